"""Each operation at BERT-base's sizes, beside the `torch` back end and the machine's limit.

pytest benches/test_kernels.py --record=kernels.json
"""

from functools import cache, partial

import pytest
import torch
from torch.utils._pytree import tree_leaves

from benches.machine import DEVICE, DTYPE, GPU
from imkern.runtime import backends
from imkern.runtime.contract import Branches, DualPrecision, Field, Heads, Norm, Sequences
from imkern.tools.bench.floor import verbs
from imkern.tools.bench.timing import seconds_of

BACKENDS = {"imkern": "auto", "torch": "torch"} | ({"imkern, cuda": "cuda"} if GPU else {})
REPEATS = 10 if GPU else 1  # so that launching overlaps running
BATCH, LENGTH, HIDDEN = 512 if GPU else 16, 128, 768  # too large for the caches
BOUND_BY_MEMORY = [
    *("gelu", "gelu_vjp", "gelu_vjp_tangent", "column_sums"),
    *("add_norm", "add_norm_vjp", "add_norm_jvp", "add_norm_vjp_tangent"),
    *("residual", "residual_tangent", "fixed_step", "polyak_step", "polyak_step_vjp"),
    *("segment_outer", "segment_dots", "segment_scale", "segment_gram"),
]
# The fewest products of a sequence's [length, length] and [length, hidden] that each needs.
ATTENTION = {"attention": 2, "attention_vjp": 5, "attention_jvp": 5, "attention_vjp_tangent": 12}


@cache
def arguments(kernels):
    """For each operation."""
    tokens = BATCH * LENGTH

    def rows(count, width, dtype=torch.float32):
        return [torch.randn(tokens, width, device=DEVICE, dtype=dtype) for _ in range(count)]

    z, (h, x, dh) = rows(4, 4 * HIDDEN, DTYPE), rows(3, HIDDEN)
    (qkv, tqkv), (branch, tbranch) = rows(2, 3 * HIDDEN, DTYPE), rows(2, HIDDEN, DTYPE)
    sequences = Sequences(torch.arange(BATCH + 1, device=DEVICE) * LENGTH, tokens, LENGTH)
    heads, field, s = Heads(sequences, 12, None), Field(1, 1), Branches(dh, branch)
    norm, dual = Norm(h[0].clone(), h[1].clone(), 1e-12, None), DualPrecision(h, h.to(DTYPE))
    residual, normed, _ = kernels.residual(s, h, x, norm, field)
    tnormed = kernels.add_norm_jvp(normed, s, norm)[1]
    step = kernels.polyak_step(dual, residual, dh, field, 0.1, sequences)[1]
    out = kernels.attention(qkv, heads)
    few = Sequences(sequences.offsets[:65], min(BATCH, 64) * LENGTH, LENGTH)
    tout = kernels.attention_jvp(qkv, out, tqkv, heads)
    return {
        "gelu": z[:1],
        "gelu_vjp": z[:2],
        "gelu_vjp_tangent": z,
        "add_norm": (s, norm),
        "add_norm_vjp": (normed, dh, norm, DTYPE),
        "add_norm_jvp": (normed, s, norm),
        "add_norm_vjp_tangent": (normed, dh, tnormed, x, norm, DTYPE),
        "residual": (s, h, x, norm, field),
        "residual_tangent": (normed, residual.r, s, h, step.size, norm, field),
        "fixed_step": (dual, residual.r, dh, field, 0.1),
        "polyak_step": (dual, residual, dh, field, 0.1, sequences),
        "polyak_step_vjp": (step, dual, 0.1, sequences),
        "column_sums": (z[0][0].float().clone(), z[0], None, 1.0),
        "segment_outer": (x[:, :2], h, sequences),
        "segment_dots": (h, x, sequences),
        "segment_scale": (h, torch.rand(BATCH, device=DEVICE), sequences),
        "segment_gram": (*torch.randn(2, few.tokens, few.tokens, device=DEVICE), few, few),
        "attention": (qkv, heads),
        "attention_vjp": (qkv, out, branch, heads),
        "attention_jvp": (qkv, out, tqkv, heads),
        "attention_vjp_tangent": (qkv, out, branch, tqkv, tout, tbranch, heads),
    }


def rate(amount, call):
    return amount / min(seconds_of(call, DEVICE) for _ in range(5))


def copy_rate():
    source, target = torch.ones(2, 2**28 if GPU else 2**25, device=DEVICE)
    return rate(2 * source.nbytes, partial(target.copy_, source))


def product_rate():
    """The best of the back ends, on large square matrices."""
    x = torch.randn(size := 8192 if GPU else 1536, size, device=DEVICE, dtype=DTYPE)
    products = [kernels.product([x], [x[0]], DTYPE) for kernels in loaded().values()]
    return max(rate(2 * size**3, partial(one.apply, x, bias=False)) for one in products)


def loaded():
    return {name: backends.load(backend, DEVICE) for name, backend in BACKENDS.items()}


@pytest.fixture
def measure(race, case):
    def run(calls, amount, unit, limit):
        def repeated(call):
            call()
            return lambda: [call() for _ in range(REPEATS)]

        calls = {name: repeated(call) for name, call in calls.items()}
        reached = REPEATS * amount / race(calls.pop("imkern"), calls, 9)
        case.update(unit=unit, rate=reached / 1e9, limit=limit() / 1e9)

    return run


@pytest.mark.parametrize("name", [*BOUND_BY_MEMORY, *ATTENTION])
def test_operation(measure, name):
    calls = {n: partial(getattr(k, name), *arguments(k)[name]) for n, k in loaded().items()}
    # A DualPrecision that is an input is read in one precision only.
    inputs = [one.state if isinstance(one, DualPrecision) else one for one in calls["imkern"].args]
    leaves = tree_leaves((inputs, calls["imkern"]()))
    tensors = {id(t): t for t in leaves if isinstance(t, torch.Tensor)}.values()
    assert all(tensor.isfinite().all() for tensor in tensors)
    if name in ATTENTION:
        measure(calls, 2 * ATTENTION[name] * BATCH * LENGTH**2 * HIDDEN, "GFLOP/s", product_rate)
    else:
        measure(calls, sum(tensor.nbytes for tensor in tensors), "GB/s", copy_rate)


@pytest.mark.parametrize("tokens", [16, 128, 1024])
@pytest.mark.parametrize("verb", ["apply", "transpose", "accumulate"])
def test_product(measure, verb, tokens):
    """Through twelve weights, as in a model: one alone would stay in the cache."""
    weights = torch.randn(12, 4 * HIDDEN, HIDDEN, device=DEVICE, dtype=DTYPE)
    x, dy = (weights.new_empty(tokens, width).normal_() for width in (HIDDEN, 4 * HIDDEN))
    sums = torch.zeros_like(weights, dtype=torch.float32)

    def through(kernels):
        products = [kernels.product([weight], [weight[:, 0]], DTYPE) for weight in weights]
        calls = [verbs(one, x, dy, into)[verb] for one, into in zip(products, sums, strict=True)]
        return lambda: [call() for call in calls][-1]

    calls = {name: through(kernels) for name, kernels in loaded().items()}
    if verb != "accumulate":
        torch.testing.assert_close(calls["imkern"](), calls["torch"](), atol=1e-2, rtol=1e-2)
    measure(calls, 2 * tokens * weights.numel(), "GFLOP/s", product_rate)
