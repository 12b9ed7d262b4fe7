"""Launches and bytes of one BERT-base layer in bf16, at 32 x 128. It needs no GPU.

Bytes are the sizes of each launch's tensors, as if nothing stayed in a cache.
"""

from collections import Counter
from contextlib import contextmanager
from dataclasses import replace
from unittest.mock import patch

import torch
from torch.utils._python_dispatch import TorchDispatchMode
from torch.utils._pytree import tree_leaves
from transformers import BertConfig
from triton.tools.tensor_descriptor import TensorDescriptor

from imkern.on_torch.engine.checks import layer_call
from imkern.on_torch.engine.choices import nth_candidate
from imkern.on_torch.kernels.triton import (
    anderson,
    fused_product,
    inference_product,
    launch,
    norm,
    self_attention,
)
from imkern.on_transformers import dry_run
from imkern.runtime import backends
from imkern.runtime.solvers import solver_for

SHAPE, MODEL = (32, 128), BertConfig(num_hidden_layers=1)
_ONCE_FOR_A_MODEL = "empty", "view", "arange", "searchsorted"  # or they launch nothing


class Count(TorchDispatchMode):
    def __init__(self):
        super().__init__()
        self.totals = Counter()

    def note(self, *groups):
        """A tensor counts once in each group: what is read, and what is written."""
        for group in groups:
            sizes = {id(t): t.nbytes for t in tree_leaves(group) if isinstance(t, torch.Tensor)}
            self.totals["megabytes"] += sum(sizes.values()) / 1e6
        self.totals["launches"] += 1

    def kernel(self, kernel, args):
        args = [one.base if isinstance(one, TensorDescriptor) else one for one in args]
        names = dict(zip(kernel.arg_names, args, strict=False))
        if kernel is anderson._anderson_record:  # only the slots in use
            names |= {"R": names["R"][: names["count"]], "Z": names["Z"][0]}
        if kernel is anderson._anderson_mix:  # and h only for a sequence that has stopped
            names |= {"Z": names["Z"][: names["count"]], "H": None}
        self.note(names)

    def __torch_dispatch__(self, op, types, args=(), kwargs=None):
        result = op(*args, **kwargs or {})
        moves = any(isinstance(one, torch.Tensor) for one in tree_leaves(result))
        if moves and not (op.is_view or any(word in op.name() for word in _ONCE_FOR_A_MODEL)):
            self.note(args, result)
        return result


@contextmanager
def counting():
    with (
        Count() as count,
        patch.object(
            type(fused_product._product),
            "run",
            lambda kernel, *args, **_: count.kernel(kernel, args),
        ),
        patch.object(launch, "architecture", lambda device: 90),
        patch.object(self_attention, "architecture", lambda device: 90),
        patch.object(norm, "architecture", lambda device: 90),
        patch.object(inference_product, "architecture", lambda device: 90),
        patch.dict(launch._READY, clear=True),
    ):
        yield count.totals


def frozen(config):
    (layer,) = dry_run.meta_layers(MODEL, torch.bfloat16, training=False)
    x, packing = dry_run.meta_input(layer, MODEL.hidden_size, SHAPE)
    layer, kernels = replace(layer, solver=solver_for(config)), backends.module("triton")
    call = layer_call(layer, kernels, x, packing, x.dtype, nth_candidate(1))
    with counting() as totals:
        call()
    return totals
