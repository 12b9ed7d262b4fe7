"""Accuracy on clean and attacked texts, with its uncertainty."""
