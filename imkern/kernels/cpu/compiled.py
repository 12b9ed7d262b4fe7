"""`kernels.processor` has these now."""

from imkern.kernels.processor import library, own_target

__all__ = ["library", "own_target"]
