"""Finding a small change of the weight that meets the margins."""
