"""Plumbing that the other parts share: files, a bounded cache, JAX's defaults."""
