"""Launches and bytes of one BERT-base layer in bf16, at 32 x 128. It needs no GPU.

Bytes are the sizes of each launch's tensors, as if nothing stayed in a cache.
"""

import json
from collections import Counter
from unittest.mock import patch

import torch
import triton
from torch.utils._python_dispatch import TorchDispatchMode
from torch.utils._pytree import tree_leaves
from transformers import BertConfig, BertModel

from imkern import IMConfig
from imkern.kernels.triton import self_attention
from imkern.models import dry_run
from imkern.reference import call_connected

SHAPE, MODEL = (32, 128), BertConfig(num_hidden_layers=1)


class Count(TorchDispatchMode):
    def __init__(self):
        super().__init__()
        self.totals = Counter()

    def note(self, tensors):
        sizes = {id(t): t.nbytes for t in tree_leaves(tensors) if isinstance(t, torch.Tensor)}
        self.totals.update(launches=1, megabytes=sum(sizes.values()) / 1e6)

    def __torch_dispatch__(self, op, types, args=(), kwargs=None):
        result = op(*args, **kwargs or {})
        if not (op.is_view or "empty" in op.name() or "view" in op.name()):
            self.note((args, kwargs, result))
        return result


def fused(training):
    count, make_solver = Count(), dry_run.make_solver

    def start_counting(*args):  # building the model is no part of it
        count.totals.clear()
        return make_solver(*args)

    with (
        patch.object(triton.JITFunction, "run", lambda _, *args, **options: count.note(args)),
        patch.object(self_attention, "has_tensor_cores", lambda device: True),
        patch.object(dry_run, "make_solver", start_counting),
        count,
    ):
        dry_run.trace_layer(MODEL, IMConfig(), torch.bfloat16, training=training, shape=SHAPE)
    return count.totals


def eager(training):
    """On the CPU, where SDPA is fused as it is on a GPU, and without dropout, in its favour."""
    layer = BertModel(MODEL).encoder.layer[0].bfloat16().eval()
    x = torch.randn(*SHAPE, 768, dtype=torch.bfloat16, requires_grad=training)
    with torch.set_grad_enabled(training), Count() as count:
        h = call_connected(layer, None, IMConfig(), x)
        if training:
            h.backward(h)
    return count.totals


if __name__ == "__main__":
    counts = {
        f"{way.__name__} {mode}": {name: round(n) for name, n in way(mode == "training").items()}
        for mode in ("inference", "training")
        for way in (fused, eager)
    }
    print(json.dumps({"format": 1, **counts}, indent=1))
