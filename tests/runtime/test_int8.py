"""`optimize(int8=True)`. Without VNNI torch gives the same numbers, slowly."""

import pytest
import torch

import imkern
from imkern import IMConfig
from imkern.runtime import int8
from tests.judging import error
from tests.support import batch_of, clone, tiny_model


@pytest.fixture(autouse=True)
def capabilities(monkeypatch):
    found = dict(torch.cpu.get_capabilities()) | {"avx512_vnni": True}
    monkeypatch.setattr(torch.cpu, "get_capabilities", lambda: found)
    return found


def im_model(solver="polyak"):
    return imkern.apply(tiny_model(dtype=torch.float32), IMConfig(layers=[0], solver=solver))


def test_products_are_exact_on_values_that_int8_holds():
    def grid(*shape):
        values = torch.randint(-127, 128, shape).float()
        values[:, 0] = 127
        return values

    weights, biases = [grid(5, 9) / 4, grid(3, 9) / 4], [grid(1, 5)[0], grid(1, 3)[0]]
    x, dy, weight = grid(4, 9) * 2.0 ** torch.arange(4)[:, None], grid(4, 8), torch.cat(weights)
    product = int8.Int8Product(weights, biases)
    assert torch.equal(product.apply(x, bias=True), x @ weight.T + torch.cat(biases))
    assert torch.equal(product.transpose(dy), dy @ weight)
    assert torch.equal(product.transpose(dy, x.clone()), x + dy @ weight)
    assert not product.apply(0 * x, bias=False).any()


@pytest.mark.parametrize("solver", ["polyak", "anderson"])
def test_it_is_near_fp32_and_a_text_does_not_depend_on_its_batch(solver):
    model, batch = im_model(solver), batch_of(9, 4)
    fast = imkern.optimize(model, int8=True)
    got = fast(**batch)[0]
    assert 1e-4 < error(got, imkern.optimize(model)(**batch)[0]) < 0.05
    assert torch.equal(fast(batch["input_ids"][1:, :4])[0][0], got[1, :4])


def test_weights_are_quantized_once_and_again_when_they_change(monkeypatch):
    made, build = [], int8.Int8Product
    monkeypatch.setattr(int8, "Int8Product", lambda *args: made.append(1) or build(*args))
    model, batch = im_model(), batch_of(6)
    fast, dense = imkern.optimize(model, int8=True), model.encoder.layer[0].output.dense
    assert torch.equal(fast(**batch)[0], fast(**batch)[0])
    assert len(made) == 8
    for change in (
        lambda: model.load_state_dict(im_model().state_dict()),
        lambda: setattr(dense, "weight", torch.nn.Parameter(torch.randn(40, 24).T)),
    ):
        change()
        assert torch.equal(fast(**batch)[0], imkern.optimize(clone(model), int8=True)(**batch)[0])


def test_it_runs_or_raises(capabilities):
    with pytest.raises(ValueError, match="float32 model on the CPU"):
        imkern.optimize(im_model().bfloat16(), int8=True)
    fast = imkern.optimize(im_model(), int8=True)
    with torch.autocast("cpu"), pytest.raises(ValueError, match="no autocast"):
        fast(**batch_of(3))
    capabilities["avx512_vnni"] = False
    with pytest.raises(RuntimeError, match="AVX-512 VNNI"):
        imkern.optimize(im_model(), int8=True)
