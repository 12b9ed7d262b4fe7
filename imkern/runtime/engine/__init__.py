"""Inference: a `ModelSpec` becomes a `Plan`, which C++ or a CUDA graph runs."""

from imkern.errors import ImkernError

PRECISIONS = ("fp32", "bf16", "int16", "int8")
"""Of the products in a frozen model's layers, on the `cpu` back end."""
GPU_PRECISIONS = ("fp32", "fp16", "bf16", "int8")
"""On the other back ends."""
ALL_PRECISIONS = ("fp32", "fp16", "bf16", "int16", "int8")


def check_precision(precision: str | None) -> None:
    if precision not in (None, *ALL_PRECISIONS):
        raise ImkernError(f"precision={precision!r} must be one of {ALL_PRECISIONS}.")
