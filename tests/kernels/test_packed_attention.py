"""A frozen model's attention and its quick GELU, for each kind of instruction that can run them."""

import numpy
import pytest
import torch

from imkern.on_torch.kernels import cpu
from imkern.on_torch.kernels import torch as plain
from imkern.runtime.compiled import processor, snapshots
from imkern.runtime.contract import Heads, Relative, Sequences, Window
from imkern.runtime.engine.spec import mapped
from tests.judging import OPERATION, assert_as_accurate, error
from tests.portable import PlainProducts

ENDS, HEADS = torch.tensor([0, 1, 1, 20, 170]), 2
GRADUAL = (torch.arange(-90, 91).sign() * torch.arange(-90, 91).abs().log1p().mul(1.4)).long() + 70
KINDS = [("fp32", "fp32"), ("bf16", "avx512_bf16"), ("bf16", "amx_bf16")]
KINDS += [("int16", name) for name in processor.INSTRUCTIONS["int16"] if "winograd" not in name]


@pytest.fixture(params=KINDS, ids=lambda kind: kind[1])
def kind(request):
    if request.param[1] not in processor.usable(request.param[0]):
        pytest.skip(f"needs {request.param[1]}")
    return request.param


def run_step(name, arguments, inputs, width, ends):
    """`arguments` takes the buffers of the offsets, the inputs and the output."""
    native, output = processor.library(), numpy.full((int(ends[-1]), width), numpy.nan, "f4")
    arrays = [*(one.numpy() for one in inputs), output]
    buffers = [native.Buffer("texts", "int64", 1, 1, 1, 0, True)]
    for place, one in enumerate(arrays, 1):
        buffers.append(native.Buffer("tokens", str(one.dtype), *[one[0].size] * 2, 1, place, True))
    given = mapped(arguments(*buffers), torch.Tensor, torch.Tensor.numpy)
    program = native.Program([(name, given, 1, 0, 0)], buffers[1:], 96, 8)
    shared = ends.numpy(), [0, len(ends) - 1], 1, torch.get_num_threads()
    program.run(*shared, arrays, numpy.empty(program.workspace_size(*shared), "f4"))
    return torch.from_numpy(output)


@pytest.mark.parametrize("holes", [False, True], ids=["", "holes"])
@pytest.mark.parametrize("positions", ["none", "window", "bias", "gradual", "any buckets"])
@pytest.mark.parametrize("width", [7, 80])
def test_it_is_as_accurate_as_torch_in_its_precision(kind, width, positions, holes):
    if kind[0] == "int16" and positions in ("gradual", "any buckets"):
        pytest.skip("position tables are multiplied only in floats")
    tokens, hidden = int(ENDS[-1]), HEADS * width
    qkv, places = torch.randn(tokens, 3 * hidden), torch.arange(tokens)
    places += holes * 3 * (places // 11)
    buckets = GRADUAL if positions == "gradual" else torch.randint(80, (21,))
    tables = [torch.randn(80, HEADS), *torch.randn(2, hidden, 80)]
    tables = [tables[0], None, None] if positions == "bias" else [None, *tables[1:]]

    def heads(sequences, places, convert):
        if positions in ("none", "window"):
            return Heads(
                sequences, HEADS, None, Window(9, places) if positions == "window" else None
            )
        return Heads(sequences, HEADS, None, None, Relative(0.1, buckets, *convert(tables), places))

    def by_head(tables):
        def pack(table):
            weights = (snapshots.pack([own.T.numpy()], [], kind[1]) for own in table.chunk(HEADS))
            return numpy.stack([weight.words for weight in weights])

        return [tables[0], *(t if t is None else pack(t) for t in tables[1:])]

    def by_formula(dtype, held):
        def convert(tables):
            return [t if t is None else t.to(held).to(dtype) for t in tables]

        given = heads(Sequences(ENDS, tokens, 150), places, convert)
        return {"context": plain.attention(qkv.to(held).to(dtype), given).context.to(held)}

    def arguments(offsets, qkv, places, context):
        return {"qkv": qkv, "heads": heads(offsets, places, by_head), "out": {"context": context}}

    threads = torch.get_num_threads()
    got = run_step(f"attention {kind[1]}", arguments, [qkv, places], hidden, ENDS)
    torch.set_num_threads(17)  # so that several share a head
    try:
        assert torch.equal(
            run_step(f"attention {kind[1]}", arguments, [qkv, places], hidden, ENDS), got
        )
    finally:
        torch.set_num_threads(threads)
    if kind[0] == "int16":
        truth = by_formula(torch.float64, torch.float64)["context"]
        in_bf16 = by_formula(torch.float64, torch.bfloat16)["context"]
        assert error(got, truth) < error(in_bf16, truth) / 5
        return
    with PlainProducts():
        eager = by_formula(torch.float32, torch.bfloat16 if kind[0] == "bf16" else torch.float32)
    assert_as_accurate({"context": got}, eager, by_formula(torch.float64, torch.float64), OPERATION)


@pytest.mark.parametrize("value", [torch.nan, torch.inf, 1e9])
@pytest.mark.parametrize("part", range(3))
def test_a_value_out_of_range_stays_in_its_text(kind, part, value):
    def arguments(offsets, qkv, context):
        return {"qkv": qkv, "heads": Heads(offsets, HEADS, None), "out": {"context": context}}

    qkv = torch.ones(int(ENDS[-1]), 3, 32)  # whose equal terms give the largest sums
    qkv[5, part, 0] = value
    got = run_step(f"attention {kind[1]}", arguments, [qkv.flatten(1)], 32, ENDS)
    assert got[1:20].isfinite().all() == (value == 1e9)
    assert (torch.cat([got[:1], got[20:]]) - 1).abs().max() < 1e-3


@pytest.mark.parametrize("window", [None, 40])
def test_trainings_attention_and_its_derivatives_in_bf16(kind, monkeypatch, window):
    if kind[0] != "bf16":
        pytest.skip("the contract tests judge fp32")
    monkeypatch.setattr(cpu, "native_instructions", lambda precision: kind[1])
    tokens, hidden = int(ENDS[-1]), HEADS * 20
    given = [*torch.randn(2, tokens, 3 * hidden), *torch.randn(2, tokens, hidden)]
    heads = Heads(Sequences(ENDS, tokens, 150), HEADS, None)
    heads = heads._replace(window=window and Window(window, torch.arange(tokens)))

    def results(kernels, heads, qkv, tqkv, dcontext, tdcontext):
        out = kernels.attention(qkv, heads)
        tout = kernels.attention_jvp(qkv, out, tqkv, heads)
        dqkv = kernels.attention_vjp(qkv, out, dcontext, heads)
        tdqkv = kernels.attention_vjp_tangent(qkv, out, dcontext, tqkv, tout, tdcontext, heads)
        return {"context": out.context, "jvp": tout.context, "vjp": dqkv, "its tangent": tdqkv}

    got = results(cpu, heads._replace(dtype=torch.bfloat16), *given)
    eager = results(plain, heads, *(one.bfloat16() for one in given))
    truth = results(plain, heads, *(one.double() for one in given))
    assert_as_accurate(got, eager, truth, OPERATION)
    for name, unrounded in results(cpu, heads, *given).items():  # only the long text is rounded
        assert torch.equal(got[name][:20], unrounded[:20])
        assert not torch.equal(got[name], unrounded)


def test_the_quick_gelu_is_within_its_stated_error():
    z = torch.cat([torch.linspace(-9, 9, 20001), torch.tensor([-1e30, 1e30, torch.nan])])[:, None]
    weight = snapshots.pack([numpy.ones((1, 1), "f4")], [], "fp32")

    def arguments(offsets, z, m):
        absent = dict.fromkeys(("bias", "skip", "activated", "next"))
        return {"matrix": weight, "x": z, "approximate_gelu": True, "y": m} | absent

    got = run_step("product fp32", arguments, [z], 1, torch.tensor([0, len(z)]))
    expected = torch.nn.functional.gelu(z.double()).float()
    torch.testing.assert_close(got, expected, rtol=0, atol=1e-4, equal_nan=True)
