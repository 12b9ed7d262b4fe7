"""No call from Python can crash the process. Under the sanitizers, none reads out of bounds."""

import contextlib
import functools
import inspect

import numpy
import pytest
import torch
from torch.utils._pytree import tree_flatten, tree_unflatten

import imkern
from imkern import IMConfig
from imkern.on_torch.kernels import cpu
from imkern.on_torch.kernels.cpu.packed import PackedProduct
from imkern.runtime.compiled import processor, snapshots
from imkern.runtime.contract import Sequences
from tests.support import batch_of, outputs_and_gradients, tiny_layer


@functools.cache
def real_calls():
    """The arguments of one call of each binding, and of attention's with each kind of table."""
    library, calls = processor.library(), {}

    def record(name, binding, *args):
        tables = [arg.relative.bias is None for arg in args if getattr(arg, "relative", None)]
        calls.setdefault((*name, *tables), (binding, args))
        return binding(*args)

    int8 = library.packed.portable_int8
    found = [(library, name) for name in dir(library) if inspect.isbuiltin(getattr(library, name))]
    found += [(int8, name) for name in ("pack_stored", "pack", "gemm")]
    found += [(library.packed.portable_bf16, "pack")]
    with pytest.MonkeyPatch.context() as patch:
        for key in found:
            patch.setattr(*key, functools.partial(record, key, getattr(*key)))
        polyaks = [(family, "polyak") for family in ("modernbert", "bert", "mpnet", "deberta-v2")]
        for family, solver in (*polyaks, ("bert", "anderson")):
            model = tiny_layer(family, dtype=torch.float32, dropout=0.1)
            imkern.apply(model, IMConfig(steps=1, solver=solver), "cpu")
            outputs_and_gradients(model.train(), batch_of(5, 2))
        e, segments = torch.randn(7, 3), Sequences(torch.tensor([0, 5, 7]), 7, 5)
        cpu.segment_outer(e, e, segments)
        cpu.segment_gram(e @ e.T, e @ e.T, segments, segments)
        cpu.segment_scale(e, torch.ones(2), segments)
        cpu.first_rows(e, segments)
        cpu.gelu(e)
        live = cpu.product([e], [e[:, 0].clone()], torch.float32)
        live.accumulate(torch.zeros_like(e), live.apply(e, bias=True, skip=e @ e.T), e, 1.0)
        PackedProduct([e], [e[:, 0]], "int8", "portable_int8").apply(e, bias=True, skip=e @ e.T)
        PackedProduct([e], None, "bf16", "portable_bf16").apply(e, bias=False)
        snapshots.pack([e.numpy()], [], "portable_int8")
    assert {key[:2] for key in calls} == set(found)
    return calls


def spoilt(value):
    """Tensors are copies, so that the sanitizer guards their true ends."""
    yield from (None, "text")
    if isinstance(value, numpy.ndarray):
        yield from (value[1:].copy(), value[..., 1:].copy(), value[:0].copy(), value[None])
        yield from (value.astype("f8"), value.astype("i4"), value.astype(">f4"), value[::-1])
    if not isinstance(value, torch.Tensor):
        yield from (-1, 0, 2**31, 2**63, float("nan"), True, False)
        return
    yield from (value[1:].clone(), value[..., 1:].clone(), value[:0].clone(), value[None])
    yield from (value.half(), value.int(), value.to("meta"), value.to_sparse(), value.sum())
    yield from (value[:1].clone().expand_as(value), value[..., :1].clone().expand_as(value))
    yield from (-value, value.flip(0), value + 1, torch.full_like(value, 2**40))
    freed = value.clone()
    freed.untyped_storage().resize_(0)
    yield freed


def test_each_argument_may_be_spoilt():
    refused = 0
    for name, (binding, args) in real_calls().items():
        leaves, tree = tree_flatten(args)
        for i, leaf in enumerate(leaves):
            for value in spoilt(leaf):
                refused += 1
                with contextlib.suppress(ValueError, TypeError, RuntimeError, AttributeError):
                    binding(*tree_unflatten([*leaves[:i], value, *leaves[i + 1 :]], tree))
                    refused -= 1
                    if isinstance(leaf, torch.Tensor) and isinstance(value, torch.Tensor):
                        assert (value.dtype, value.device) == (leaf.dtype, leaf.device), (name, i)
    assert refused > 1500
