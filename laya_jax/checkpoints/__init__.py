"""Finding, reading, writing and converting checkpoints."""
