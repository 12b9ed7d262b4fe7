"""Blocks, solvers and weights put together, and the ways to run them."""
