"""The model's ops. Each file holds an XLA reference beside its Pallas kernel for Hopper GPUs."""
