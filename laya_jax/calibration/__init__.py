"""From raw logits to probabilities that can be trusted."""
