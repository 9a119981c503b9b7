"""The HTTP server. Needs the `serve` extra."""
