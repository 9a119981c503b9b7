"""The network as Flax NNX modules."""
