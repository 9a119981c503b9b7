"""The model's ops. Each has an XLA reference beside its kernels."""
