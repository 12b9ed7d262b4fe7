"""The definition of an IM connection, by autograd: the baseline of tests and benchmarks."""

from imkern.reference.connection import connection
from imkern.reference.layers import eager_connections

__all__ = ["connection", "eager_connections"]
