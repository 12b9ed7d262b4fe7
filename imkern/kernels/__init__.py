"""The contract of operations, and one folder for each back end."""
