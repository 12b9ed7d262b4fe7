"""A grid of training runs, their saved predictions, and the tables made from them."""
