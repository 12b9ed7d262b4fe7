"""Whether a training step's activations fit in memory, or are better recomputed."""

import os
from dataclasses import replace
from functools import cache
from typing import Any

import torch
from torch import Tensor

from imkern.on_torch.autograd.layer import Layer
from imkern.runtime import backends
from imkern.runtime.container import memory_limit
from imkern.runtime.solvers.solver import EVERYTHING

SHARE = 0.25  # of a device's memory, for all of a model's connections
_TOKEN_BYTES: dict[Any, int] = {}


@cache
def budget(device: torch.device) -> float:
    """The bytes that activations may take. It ignores what is free, so as to be repeatable."""
    if device.type == "cuda":
        return SHARE * torch.cuda.get_device_properties(device).total_memory
    if device.type != "cpu" or not hasattr(os, "sysconf"):
        return 0
    total = os.sysconf("SC_PHYS_PAGES") * os.sysconf("SC_PAGE_SIZE")
    least = min(total, memory_limit() or total)
    return SHARE * least / int(os.environ.get("LOCAL_WORLD_SIZE", 1))


def token_bytes(layer: Layer, x: Tensor) -> int:
    """What the layer keeps for each token if it recomputes nothing."""
    operand = backends.load(layer.backend, x.device).operand_dtype(layer.dtype)
    shapes = tuple(t if t is None else t.shape for t in layer.tensors)
    key = layer.block, layer.solver, layer.settings.heads, operand, shapes
    if key not in _TOKEN_BYTES:
        tensors = [s if s is None else torch.empty(s, device="meta") for s in shapes]
        layer, token = (
            replace(layer, tensors=tensors, dtype=operand, relative=None, adapters=()),
            torch.empty(1, x.shape[1], dtype=operand, device="meta"),
        )
        packing, weights = layer.empty_packing(token, 1, 1), layer.bind(backends.module("torch"))
        saved = layer.solver.saved_like(layer.equation(token, packing, None, weights), EVERYTHING)
        _TOKEN_BYTES[key] = sum(tensor.nbytes for tensor in saved)
    return _TOKEN_BYTES[key]


def must_recompute(layer: Layer, x: Tensor, earlier: int) -> bool:
    """Whether it would pass the budget, if the `earlier` connections kept theirs too.

    Compiled code cannot depend on the number of tokens, so it always recomputes.
    """
    if torch.compiler.is_compiling() or not torch.is_grad_enabled():
        return True
    return (earlier + 1) * len(x) * token_bytes(layer, x) > budget(x.device)
