"""Long documents, large label sets, schemas and presets, over any predictor."""
