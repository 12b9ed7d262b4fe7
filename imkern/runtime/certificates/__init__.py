"""What a repair guarantees, and checking that in the model that answers."""
