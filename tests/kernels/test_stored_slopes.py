"""A tuned plan for a GPU stores GELU's slope where only the VJP would read GELU's input."""

from collections import Counter

import pytest
import torch

import imkern
from imkern import IMConfig
from imkern.errors import UnavailableError
from imkern.on_torch.engine import choices
from imkern.on_torch.engine.interpreter import Interpreter
from imkern.on_transformers.modules import read_spec
from imkern.runtime import backends
from imkern.runtime.engine.spec import outline
from tests.judging import GPU, error
from tests.kernels.test_inference import new_card  # noqa: F401
from tests.support import tiny_layer

pytest.importorskip("triton")

from imkern.on_torch.kernels.int8 import Int8Product
from imkern.on_torch.kernels.triton.inference_product import Int8InferenceProduct, _Epilogues

KERNELS = backends.module("triton")


def test_slopes_are_stored_unless_a_later_pass_needs_the_input_or_nothing_is_tuned():
    model = imkern.apply(tiny_layer(dtype=torch.bfloat16), IMConfig(steps=4, solver="polyak"))
    shapes, tensors = outline(read_spec(model)[0])

    def plan(choose):
        run = Interpreter(tensors, KERNELS, model.dtype, model.device, choose, later_passes=True)
        return run.plan(shapes)

    def counts(plan):
        kernels = Counter(str(operation.kernel) for operation in plan.operations)
        return [kernels[n] for n in ("apply_gelu_slope", "transpose_times", "transpose_gelu_vjp")]

    tuned = plan(lambda job: job.candidates[0])
    assert counts(tuned) == [4, 4, 0]
    assert counts(tuned.rival) == [3, 3, 1]
    assert counts(plan(None)) == [0, 0, 4]


@pytest.mark.usefixtures("new_card")
@pytest.mark.parametrize("precision", ["fp16", "int8"])
def test_a_wrong_stored_slope_is_found_on_first_use(precision, monkeypatch):
    def eightfold(self, x, skip, right=_Epilogues.apply_gelu_slope):
        slopes, m = right(self, x, skip)
        return 8 * slopes, m

    monkeypatch.setattr(_Epilogues, "apply_gelu_slope", eightfold)
    monkeypatch.setattr(choices, "has_choices", lambda *_: True)
    model = tiny_layer(dtype=torch.float32, hidden=16, heads=1).to(GPU)
    imkern.apply(model, IMConfig(solver="gradient", steps=1), "torch")
    with pytest.raises(UnavailableError, match="from the fp64 answer"):
        imkern.optimize(model, precision=precision, backend="triton")


@pytest.mark.parametrize("way", [0, 1], ids=["library", "fused"])
@pytest.mark.parametrize("in_int8", [False, True], ids=["fp16", "int8"])
def test_a_stored_slope_gives_the_vjp_that_the_input_gives(way, in_int8):
    weight, x, dy, skip = torch.randn(4, 32, 32).to(GPU, torch.float16) / 2

    def choose(job):
        return job.candidates[way]

    if in_int8:  # as a later pass, which adds a change to the last full pass's z
        plain = Int8Product(weight.float(), weight[0].float(), (), x.dtype)
        product = Int8InferenceProduct(plain, choose)
        x, dy = (plain.quantize(rows, None) for rows in (x, dy))
        z, m = product.apply_change(x, skip, keep=True, gelu=True)
    else:
        product = backends.for_inference(KERNELS, choose).product([weight], [weight[0]], x.dtype)
        skip, (z, m) = None, product.apply_gelu(x, keep=True)
    slopes, activated = product.apply_gelu_slope(x, skip)
    tolerance = torch.finfo(torch.float16).eps
    assert error(activated, m) < tolerance
    assert error(product.transpose_times(dy, slopes), product.transpose_gelu_vjp(dy, z)) < tolerance
