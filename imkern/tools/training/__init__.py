"""Fine-tuning, with or without IM connections."""
