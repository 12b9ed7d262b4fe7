"""Packed products, for each kind of instruction that this processor has."""

import math

import pytest
import torch
from torch.nn.functional import gelu

from imkern.on_torch.kernels import cpu
from imkern.on_torch.kernels.cpu.packed import PackedProduct
from imkern.runtime.compiled import processor
from imkern.runtime.compiled.processor import INSTRUCTIONS
from tests.judging import OPERATION, assert_as_accurate, error
from tests.portable import running_sum

SHAPES = [(1, 3, [2]), (17, 70, [26] * 3), (2, 3100, [5]), (300, 9, [20]), (9, 448, [320])]
SHAPES += [(9, 257, [260])]
KINDS = [(precision, name) for precision, names in INSTRUCTIONS.items() for name in names]
UNROTATED = "unrotated_int16"  # which only trains


@pytest.fixture(params=[*KINDS, ("int16", UNROTATED)], ids=lambda pair: pair[1])
def kind(request):
    precision, name = request.param
    if name.replace("unrotated", "winograd") not in processor.usable(precision):
        pytest.skip(f"needs {name}")
    return request.param


def held(precision, *operands):
    """The values that a product of floats multiplies, in fp64."""
    return [(x.bfloat16() if precision == "bf16" else x).double() for x in operands]


def skip_if_too_short(kind, terms):
    if kind[1] == "winograd_fp32" and terms < processor.WINOGRAD_WIDTH:
        pytest.skip("no sum this short takes the rule")


def rounding_error(kind, terms):
    """Of a product of integers, on normal operands. Each side adds step / √12.

    A step is about 3.5 deviations over the top, or else what keeps the norm at 46,000.
    """
    tops = {"winograd_int8": (63, 64), "avx2": (63, 127)}.get(kind[1], (127, 127))
    steps = [max(terms, 64) ** 0.5 / 46000] * 2 if kind[0] == "int16" else [3.5 / t for t in tops]
    return math.hypot(*steps) / 12**0.5


@pytest.mark.parametrize(("tokens", "inputs", "heights"), SHAPES)
def test_it_is_the_product_of_the_rounded_operands(kind, tokens, inputs, heights):
    outputs = sum(heights)
    weight, bias = torch.randn(outputs, inputs), torch.randn(outputs)
    skip_if_too_short(kind, inputs)
    x, dy = (torch.randint(-40, 83, (tokens, width)) / 37 for width in (inputs, outputs))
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
    pairs = held(kind[0], x, weight), held(kind[0], dy, weight.T)
    truth = results(*(a @ b.T for a, b in pairs))
    if "int" in kind[0]:
        assert error(got["all"], truth["all"]) < 1.5 * rounding_error(kind, inputs)
    else:
        assert_as_accurate(got, results(*(running_sum(a, b.T) for a, b in pairs)), truth, OPERATION)


@pytest.mark.parametrize(
    ("tokens", "inputs", "heights"), [*SHAPES, (0, 3, [2]), (257, 70, [9]), (3100, 9, [2])]
)
def test_a_weights_gradient_is_the_sum_over_the_rounded_tokens(kind, tokens, inputs, heights):
    if kind[0] == "int8" or kind[1] == "portable_bf16":
        pytest.skip("nothing trains on these")
    skip_if_too_short(kind, tokens)
    x, dy = torch.randn(tokens, inputs), torch.randn(tokens, 130 + heights[0])
    before = torch.randn(dy.shape[1], inputs)
    PackedProduct([before], None, *kind).accumulate(got := before.clone(), dy, x, -0.5)
    a, b = held(kind[0], dy.T, x.T)
    if not tokens:
        assert torch.equal(got, before)
        return
    eager, truth = before - 0.5 * running_sum(a, b.T), before - 0.5 * a @ b.T
    if kind[0] == "int16":
        assert error(got, truth) < 1.5 * rounding_error(kind, tokens)
    else:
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
    expected, address = second.apply(x, bias=False), first.forwards.words.data_ptr()
    del first
    assert PackedProduct([weights[2]], None, "fp32").forwards.words.data_ptr() == address
    assert torch.equal(second.apply(x, bias=False), expected)


@pytest.mark.parametrize(("tokens", "inputs", "heights"), SHAPES)
def test_the_sums_of_the_rounded_operands_are_exact(kind, tokens, inputs, heights):
    """A dozen roundings in fp32 surround them."""
    if kind[1] == UNROTATED:
        pytest.skip("its instructions are those of winograd_int16")
    kernel = getattr(processor.library().packed, kind[1])
    assert kernel.trial_error(min(tokens, 40), inputs, min(sum(heights), 78)) < 12 * 2**-23


@pytest.mark.parametrize("inputs", [64, 3100])
def test_no_sum_overflows_or_saturates(kind, inputs):
    """A row that is parallel to a weight's gives the largest sum. Rotated, one term fills a row."""
    weight = torch.randn(1, inputs).sign() * torch.tensor([[1.0], [-1.0]])
    x = torch.cat([weight, torch.eye(1, inputs)])
    y = PackedProduct([weight], None, *kind).apply(x, bias=False)
    assert error(y[:2], x[:2] @ weight.T) < 0.01
    weight = torch.eye(1, inputs) * torch.tensor([[1.0], [-1.0]])
    y = PackedProduct([weight], None, *kind).apply(weight, bias=False)
    assert error(y, weight @ weight.T) < 0.01


def test_bytes_give_up_range_where_their_sum_would_overflow():
    """Rotated, these rows have one size throughout, and 127² times their length is above 2³¹."""
    weight = torch.eye(1, 256).repeat(1, 530)
    y = PackedProduct([weight], None, "int8", processor.best("int8", False)).apply(
        weight, bias=False
    )
    assert error(y, weight @ weight.T) < 0.01


@pytest.mark.parametrize("uneven", ["outliers", "means", "rows", "outputs", "channels"])
def test_uneven_operands_cost_no_accuracy(kind, uneven):
    if kind[0] == "bf16" or (uneven == "channels" and kind[0] != "fp32"):
        pytest.skip("only rounding to these bits limits it")
    x, weight, sizes = torch.randn(40, 768), torch.randn(70, 768), torch.ones(40, 70).double()
    if uneven == "outliers":  # of which two would meet in one of Winograd's pairs
        x[:, [3, 19, 300]] *= 1000
    elif uneven == "means":
        x += 30
    elif uneven == "channels":
        x, weight = x * (scale := torch.logspace(-5, 5, 768)), weight / scale
    else:
        side = x if uneven == "rows" else weight
        side *= (scale := torch.logspace(-25, 25, len(side))[:, None])
        sizes *= scale if uneven == "rows" else scale.T
    got = PackedProduct([weight], None, *kind).apply(x, bias=False) / sizes
    truth = x.double() @ weight.double().T / sizes
    if kind[0] == "fp32":
        eager = (running_sum(x, weight.T) / sizes).float()
        assert_as_accurate({"y": got}, {"y": eager}, {"y": truth}, OPERATION)
    elif kind[1] == UNROTATED:  # which has only to stand in for bf16
        a, b = held("bf16", x, weight)
        assert error(got, truth) < error(a @ b.T / sizes, truth) / 3
    else:
        assert error(got, truth) < 1.5 * rounding_error(kind, 768)


def test_a_row_depends_on_no_other_and_on_no_thread(kind):
    product, x = PackedProduct([torch.randn(70, 200)], None, *kind), torch.randn(110, 200)
    x[1], x[2], x[3, 199], x[4, 0] = 0, 5, torch.nan, torch.inf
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


@pytest.mark.parametrize("inputs", [320, 768, 3400])
def test_a_few_rows_get_the_bits_that_they_have_among_many(kind, inputs):
    """Up to sixteen rows take Winograd's loop in short stretches."""
    product = PackedProduct([torch.randn(150, inputs)], [torch.randn(150)], *kind)
    x, skip = torch.randn(40, inputs), torch.randn(40, 150)
    y = product.apply(x, bias=True, skip=skip)
    for rows in (1, 8, 9, 15, 16, 17):
        assert torch.equal(product.apply(x[:rows], bias=True, skip=skip[:rows]), y[:rows])


def test_instructions_that_give_a_wrong_answer_are_not_used(monkeypatch):
    monkeypatch.setattr(processor, "usable", lambda precision: ["portable_bf16", "portable_int8"])
    monkeypatch.setattr(processor.library().packed.portable_bf16, "trial_error", lambda *sizes: 1)
    monkeypatch.setattr(processor, "native_instructions", processor.native_instructions.__wrapped__)
    with pytest.warns(RuntimeWarning) as caught:
        assert processor.best.__wrapped__("bf16") == "portable_int8"
    assert ["wrong answer" in str(one.message) for one in caught] == [True, False]


def test_the_best_that_the_processor_has_is_used(recwarn):
    for precision in INSTRUCTIONS:
        assert processor.best.__wrapped__(precision) == processor.usable(precision)[0]
    assert not [one for one in recwarn if "wrong answer" in str(one.message)]


@pytest.mark.parametrize("repeated", [False, True])
@pytest.mark.parametrize("dtype", [torch.float32, torch.bfloat16], ids=str)
def test_a_wide_live_product_is_right_and_answers_alike_in_any_batch(dtype, repeated):
    """On Zen, these are wide and tall enough for Winograd's rule."""
    weight, x, dy = torch.randn(320, 260), torch.randn(400, 260), torch.randn(400, 320)
    product = cpu.product(weight.chunk(2), None, dtype, repeated=repeated)
    product.accumulate(gradient := torch.zeros_like(weight), dy, x, 1.0)
    got = {"y": product.apply(x, bias=False), "dx": product.transpose(dy), "dw": gradient}
    sides = {"y": (x, weight.T), "dx": (dy, weight), "dw": (dy.T, x)}
    eager = {name: running_sum(a.to(dtype), b.to(dtype)) for name, (a, b) in sides.items()}
    truth = {name: a.double() @ b.double() for name, (a, b) in sides.items()}
    assert_as_accurate(got, eager, truth, OPERATION)
    assert torch.equal(product.apply(x[7:9], bias=False), got["y"][7:9])
    if repeated:
        assert torch.equal(product.transpose(dy[7:9]), got["dx"][7:9])
