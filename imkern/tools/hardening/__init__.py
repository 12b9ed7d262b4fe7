"""Making a classifier harder to fool, in stages that are each measured on held-out rows."""
