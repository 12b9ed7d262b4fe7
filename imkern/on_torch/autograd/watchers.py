"""Noticing a call that must consist of ordinary operations."""

import torch
from torch import Tensor


def is_watched(tensor: Tensor) -> bool:
    """Whether something traces, transforms or captures the call that has this tensor."""
    return (
        torch.compiler.is_compiling()
        or torch._C._get_tracing_state() is not None
        or torch._C._len_torch_dispatch_stack() > 0
        or torch._C._are_functorch_transforms_active()
        or torch._C._functorch.is_legacy_batchedtensor(tensor)
        or (tensor.is_cuda and torch.cuda.is_current_stream_capturing())
    )
