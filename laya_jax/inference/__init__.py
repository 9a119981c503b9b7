"""From requests to raw logits, and from those to typed answers."""
