"""From states and questions to rows of token ids. Nothing here uses JAX."""
