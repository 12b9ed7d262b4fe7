"""The definition of an IM connection, by autograd: the baseline of tests and benchmarks."""

from imkern.on_torch.reference.layers import call_connected, eager_connections

__all__ = ["call_connected", "eager_connections"]
