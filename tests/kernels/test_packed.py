"""Packed products, for each kind of instruction that this processor has."""

import pytest
import torch
from torch.nn.functional import gelu

from imkern.on_torch.kernels.cpu.packed import PackedProduct
from imkern.runtime.compiled import processor
from imkern.runtime.compiled.processor import INSTRUCTIONS
from tests.judging import OPERATION, assert_as_accurate, error
from tests.portable import running_sum

SHAPES = [(1, 3, [2]), (17, 70, [26] * 3), (2, 3100, [5]), (300, 9, [20])]


@pytest.fixture(
    params=[(precision, name) for precision, names in INSTRUCTIONS.items() for name in names],
    ids=lambda pair: pair[1],
)
def kind(request):
    precision, name = request.param
    if name not in processor.usable(precision):
        pytest.skip(f"needs {name}")
    return request.param


def held(precision, name, x, weight):
    """The values that the product multiplies, in fp64."""
    if precision == "bf16":
        x, weight = x.bfloat16(), weight.bfloat16()
    elif precision == "int8":
        low, high = x.aminmax(dim=1, keepdim=True)
        step = (high - low) / (127 if name == "avx2" else 255)
        scale = weight.abs().amax(1, keepdim=True) / 127
        x = low.double() + ((x - low) / step).round() * step.double()
        weight = (weight / scale).round() * scale.double()
    return x.double(), weight.double()


@pytest.mark.parametrize(("tokens", "inputs", "heights"), SHAPES)
def test_it_is_the_product_of_the_rounded_operands(kind, tokens, inputs, heights):
    outputs = sum(heights)
    weight, bias = torch.randn(outputs, inputs), torch.randn(outputs)
    # Levels with no ties between them, at which rounding would be a matter of the last bit.
    x, dy = (torch.randint(-40, 83, (tokens, width)) / 37 for width in (inputs, outputs))
    x[:, :2] = dy[:, :2] = torch.tensor([-40, 85]) / 37 + 0.003
    skip, dx = torch.randn(tokens, outputs), torch.randn(tokens, inputs)
    product = PackedProduct(weight.split(heights), bias.split(heights), *kind)

    def results(ty, pulled):
        y = ty + bias
        parts = [y, ty, y + skip, y, gelu(y), gelu(y), pulled, pulled + dx]
        return {"all": torch.cat([part.flatten() for part in parts])}

    got = [
        *(product.apply(x, bias=True), product.apply(x, bias=False)),
        *(product.apply(x, bias=True, skip=skip), *product.apply_gelu(x, keep=True)),
        *(product.apply_gelu(x, keep=False)[1], product.transpose(dy)),
        product.transpose(dy, into=dx.clone()),
    ]
    got = {"all": torch.cat([part.flatten() for part in got])}
    pairs = held(*kind, x, weight), held(*kind, dy, weight.T)
    truth = results(*(a @ b.T for a, b in pairs))
    if kind[0] == "int8":  # the sums are exact, and a dozen roundings in fp32 surround them
        assert error(got["all"], truth["all"]) < 12 * torch.finfo(torch.float32).eps
    else:
        assert_as_accurate(got, results(*(running_sum(a, b.T) for a, b in pairs)), truth, OPERATION)


@pytest.mark.parametrize(("tokens", "inputs", "heights"), [*SHAPES, (0, 3, [2])])
def test_a_weights_gradient_is_the_sum_over_the_rounded_tokens(kind, tokens, inputs, heights):
    if kind[0] == "int8" or kind[1] == "portable_bf16":
        pytest.skip("nothing trains on these")
    x, dy = torch.randn(tokens, inputs), torch.randn(tokens, 130 + heights[0])
    before = torch.randn(dy.shape[1], inputs)
    PackedProduct([before], None, *kind).accumulate(got := before.clone(), dy, x, -0.5)
    a, b = held(*kind, dy.T, x.T)
    if not tokens:
        assert torch.equal(got, before)
        return
    eager, truth = before - 0.5 * running_sum(a, b.T), before - 0.5 * a @ b.T
    assert_as_accurate({"sum": got}, {"sum": eager}, {"sum": truth}, OPERATION)


@pytest.mark.parametrize("dtype", [torch.bfloat16, torch.float16], ids=str)
def test_a_weight_that_is_stored_in_16_bits_gives_what_its_values_give(kind, dtype):
    weight, x, dy = torch.randn(70, 41).to(dtype), torch.randn(9, 41), torch.randn(9, 70)
    weight[3] *= 1e-6  # which is subnormal in fp16
    stored, widened = (PackedProduct([one], None, *kind) for one in (weight, weight.float()))
    assert torch.equal(stored.apply(x, bias=False), widened.apply(x, bias=False))
    assert torch.equal(stored.transpose(dy), widened.transpose(dy))


def test_recycled_memory_is_never_that_of_a_living_weight():
    x, weights = torch.randn(3, 20), torch.randn(3, 30, 20)
    first, second = (PackedProduct([one], None, "fp32") for one in weights[:2])
    expected, address = second.apply(x, bias=False), first.forwards.arrays[0].data_ptr()
    del first
    assert PackedProduct([weights[2]], None, "fp32").forwards.arrays[0].data_ptr() == address
    assert torch.equal(second.apply(x, bias=False), expected)


def test_the_largest_bytes_do_not_saturate(kind):
    x, weight = torch.ones(1, 64), torch.tensor([[1.0], [-1.0]]).expand(2, 64)
    x[0, 0] = 0
    y = PackedProduct([weight], None, *kind).apply(x, bias=False)
    torch.testing.assert_close(y, torch.tensor([[63.0, -63.0]]))


def test_a_row_depends_on_no_other_and_on_no_thread(kind):
    product, x = PackedProduct([torch.randn(70, 40)], None, *kind), torch.randn(110, 40)
    x[1], x[2], x[3, 39], x[4, 0] = 0, 5, torch.nan, torch.inf
    before = torch.get_num_threads()
    torch.set_num_threads(3)
    try:
        y = product.apply(x, bias=False)
    finally:
        torch.set_num_threads(before)
    assert y.isfinite().all(1).tolist() == [row not in (3, 4) for row in range(110)]
    assert not y[1].any()
    for row in (0, 2, 109):
        assert torch.equal(product.apply(x[row, None], bias=False)[0], y[row])


def test_instructions_that_give_a_wrong_answer_are_not_used(monkeypatch):
    monkeypatch.setattr(processor, "usable", lambda precision: ["portable_bf16", "portable_int8"])
    monkeypatch.setattr(processor.library().packed.portable_bf16, "multiplies_rightly", bool)
    monkeypatch.setattr(processor, "native_instructions", processor.native_instructions.__wrapped__)
    with pytest.warns(RuntimeWarning) as caught:
        assert processor.best.__wrapped__("bf16") == "portable_int8"
    assert ["wrong answer" in str(one.message) for one in caught] == [True, False]


def test_the_best_that_the_processor_has_is_used(recwarn):
    for precision in INSTRUCTIONS:
        assert processor.best.__wrapped__(precision) == processor.usable(precision)[0]
    assert not [one for one in recwarn if "wrong answer" in str(one.message)]
