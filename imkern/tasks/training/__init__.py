"""Fine-tuning on transformers' Trainer, with or without IM connections."""
