"""All that knows transformers and peft: `apply`, `optimize`, loading and saving."""
