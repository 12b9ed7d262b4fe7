"""Inference: a `ModelSpec` becomes a `Plan`, which C++ or a CUDA graph runs."""

PRECISIONS = ("fp32", "bf16", "int16", "int8")
"""Of the products in a frozen model's layers."""
