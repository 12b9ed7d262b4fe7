"""The settings of a connection, and the solvers of its equation."""
