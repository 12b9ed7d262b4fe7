"""The definition of an IM connection, by autograd: the baseline of tests and benchmarks."""

from imkern.reference.layers import call_connected, eager_connections

__all__ = ["call_connected", "eager_connections"]
