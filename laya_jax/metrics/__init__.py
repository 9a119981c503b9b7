"""What is computed from labelled logits, in NumPy and with error bars."""
