"""Each operation at BERT-base's sizes, in GB/s beside a plain copy's.

pytest benches/test_kernels.py --benchmark-json=kernels.json
"""

import pytest
import torch
from torch.utils._pytree import tree_leaves

from imkern.bench.meters import timed
from imkern.kernels import backends
from imkern.kernels.contract import Field, Heads, Norm, Sequences, Split, Stream

GPU = torch.cuda.is_available()
DEVICE, DTYPE = (
    (torch.device("cuda", 0), torch.bfloat16) if GPU else (torch.device("cpu"), torch.float32)
)
BACKENDS = ["torch", "triton", "cuda"] if GPU else ["torch", "cpu"]
BATCH, LENGTH, HIDDEN = 512 if GPU else 16, 128, 768  # too large for the caches
OPERATIONS = [
    *("gelu", "gelu_vjp", "gelu_vjp_tangent"),
    *("add_norm", "add_norm_vjp", "add_norm_jvp", "add_norm_vjp_tangent"),
    *(
        "residual",
        "residual_tangent",
        "fixed_step",
        "polyak_step",
        "polyak_step_vjp",
        "column_sums",
    ),
    *("attention", "attention_vjp", "attention_jvp", "attention_vjp_tangent"),
]


def arguments(kernels):
    """For each operation."""
    tokens = BATCH * LENGTH

    def rows(count, width, dtype=torch.float32):
        return [torch.randn(tokens, width, device=DEVICE, dtype=dtype) for _ in range(count)]

    z, (h, x, dh) = rows(4, 4 * HIDDEN, DTYPE), rows(3, HIDDEN)
    (qkv, tqkv), (branch, tbranch) = rows(2, 3 * HIDDEN, DTYPE), rows(2, HIDDEN, DTYPE)
    sequences = Sequences(torch.arange(BATCH + 1, device=DEVICE) * LENGTH, tokens, LENGTH)
    heads, field, s = Heads(sequences, 12, None), Field(1, 1), Split(dh, branch)
    norm, stream = Norm(h[0].clone(), h[1].clone(), 1e-12, None), Stream(h, h.to(DTYPE))
    residual, normed, _ = kernels.residual(s, h, x, norm, field)
    tnormed = kernels.add_norm_jvp(normed, s, norm)[1]
    step = kernels.polyak_step(stream, residual, dh, field, 0.1, sequences)[1]
    out = kernels.attention(qkv, heads)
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
        "fixed_step": (stream, residual.r, dh, field, 0.1),
        "polyak_step": (stream, residual, dh, field, 0.1, sequences),
        "polyak_step_vjp": (step, stream, 0.1, sequences),
        "column_sums": (z[0][0].float().clone(), z[0], None, 1.0),
        "attention": (qkv, heads),
        "attention_vjp": (qkv, out, branch, heads),
        "attention_jvp": (qkv, out, tqkv, heads),
        "attention_vjp_tangent": (qkv, out, branch, tqkv, tout, tbranch, heads),
    }


@pytest.fixture(scope="module", params=BACKENDS)
def bound(request):
    kernels = backends.load(request.param, DEVICE)
    return kernels, arguments(kernels)


@pytest.fixture(scope="module")
def copy_rate():
    source, target = torch.ones(2, 2**28 if GPU else 2**25, device=DEVICE)
    return 2 * source.nbytes / min(timed(lambda: target.copy_(source), DEVICE)[1] for _ in range(5))


@pytest.mark.parametrize("name", OPERATIONS)
def test_operation(benchmark, bound, copy_rate, name):
    kernels, given = bound
    benchmark.group, repeats = name, 10 if GPU else 1  # so that launching overlaps running

    def run():
        for _ in range(repeats):
            result = getattr(kernels, name)(*given[name])
        return result

    result, _ = benchmark.pedantic(timed, (run, DEVICE), rounds=7, warmup_rounds=1)
    # A Stream that is an input is read in one precision only.
    inputs = [one.state if isinstance(one, Stream) else one for one in given[name]]
    tensors = {id(t): t for t in tree_leaves((inputs, result)) if isinstance(t, torch.Tensor)}
    assert all(tensor.isfinite().all() for tensor in tensors.values())
    rate = repeats * sum(t.nbytes for t in tensors.values()) / benchmark.stats["median"]
    benchmark.extra_info.update(format=1, gb_per_s=rate / 1e9, share_of_copy=rate / copy_rate)
