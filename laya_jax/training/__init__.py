"""Fine-tuning, on the modules, rows and reader that inference uses."""
