"""Reading a saved model's files as data, with neither torch nor transformers."""
