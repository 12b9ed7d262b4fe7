"""A sequence's result depends on its real tokens, and on nothing else in the batch."""

import pytest
import torch

import imkern
from imkern import IMConfig
from tests.judging import assert_exact
from tests.support import batch_of, clone, outputs_and_gradients, reference, tiny_layer, tiny_model

CONFIG = IMConfig(steps=2, lr=0.1)
RAGGED = torch.tensor([[0, 0, 1, 1], [1, 0, 1, 0], [0, 0, 0, 0], [0, 1, 0, 0]])


def test_left_padding_holes_and_an_empty_row(backend):
    model = tiny_model(layers=1)
    batch = {"input_ids": torch.randint(3, 50, RAGGED.shape), "attention_mask": RAGGED}
    fused = imkern.apply(clone(model, backend.device), CONFIG, backend.name)
    assert_exact(outputs_and_gradients(fused, batch), reference(model, batch, CONFIG))


@pytest.mark.parametrize("dtype", [torch.float32, torch.float16], ids=str)
def test_padding_may_hold_anything_and_comes_out_as_zeros(backend, dtype):
    model = imkern.apply(
        tiny_model(dtype=dtype).to(backend.device), IMConfig(steps=1, lr=0.1), backend.name
    )
    layer, mask = model.encoder.layer[0], backend.put(RAGGED)
    padding = mask[..., None] == 0
    x = torch.randn(4, 4, 24).to(backend.device, dtype)
    poisoned = x.masked_fill(padding, torch.nan).requires_grad_()
    h = layer(poisoned, mask)
    h.backward(x.masked_fill(padding, torch.inf))
    assert torch.equal(h, layer(x, mask))
    assert not h.masked_select(padding).any()
    assert all(t.grad.isfinite().all() for t in (poisoned, *layer.parameters()))


def test_a_sentence_is_the_same_alone_and_in_a_padded_batch(backend):
    model = imkern.apply(tiny_model(layers=1).to(backend.device), CONFIG, backend.name)
    batch = backend.put(batch_of(6, 3))
    alone = model(batch["input_ids"][1:, :3])[0]
    assert_exact({"h": model(**batch)[0][1:, :3]}, {"h": alone})


def test_a_nan_stays_in_its_sequence(backend):
    layer = imkern.apply(tiny_model().to(backend.device), CONFIG, backend.name).encoder.layer[0]
    x = torch.randn(3, 2, 24, dtype=torch.float64, device=backend.device)
    x[1, 0, 5] = torch.nan
    h = layer(x)
    assert h[1].isnan().all()
    assert h[::2].isfinite().all()


@pytest.mark.parametrize("shape", [(2, 3), (0, 3)])
def test_a_batch_with_no_real_token(backend, shape):
    layer = imkern.apply(tiny_model().to(backend.device), CONFIG, backend.name).encoder.layer[0]
    x = torch.randn(*shape, 24, dtype=torch.float64, device=backend.device)
    h = layer(x, torch.zeros(shape, device=backend.device))
    h.sum().backward()
    assert h.shape == x.shape
    assert not h.any()
    assert not any(weight.grad.any() for weight in layer.parameters())


def test_every_form_of_a_padding_mask_is_read():
    model, batch = imkern.apply(tiny_model(), CONFIG), batch_of(4, 2)
    ids, mask = batch.values()
    square = mask.bool()[:, None, None].expand(2, 1, 4, 4)
    additive = torch.zeros(2, 1, 4, 4, dtype=torch.float64).masked_fill(~square, -torch.inf)
    for form in (mask.bool(), mask.float(), square, additive, additive[:, :, :1]):
        assert torch.equal(model(ids, form)[0], model(**batch)[0])


@pytest.mark.parametrize(
    ("mask", "message"),
    [
        (torch.ones(1, 1, 4, 4).tril().bool(), "causal mask"),
        (torch.full((1, 1, 4, 4), -1.0), "holds a bias"),
        (torch.ones(1, 4, 4), "3 dimensions"),
        (torch.ones(1, 5), r"shape \(1, 5\)"),
        ("block mask", "str"),
    ],
)
def test_any_other_mask_is_refused(mask, message):
    layer = imkern.apply(tiny_model(), CONFIG).encoder.layer[0]
    with pytest.raises(ValueError, match=message):
        layer(torch.randn(1, 4, 24, dtype=torch.float64), mask)


def test_windows_and_angles_count_padding_and_holes(backend):
    model, mask = (
        tiny_layer("modernbert"),
        torch.tensor([[0, 1, 1, 0, 0, 1, 1], [1, 0, 1, 1, 0, 0, 0]]),
    )
    batch = {"input_ids": torch.randint(3, 50, mask.shape), "attention_mask": mask}
    batch["position_ids"] = torch.randint(99, mask.shape)
    fused = imkern.apply(clone(model, backend.device), CONFIG, backend.name)
    assert_exact(outputs_and_gradients(fused, batch), reference(model, batch, CONFIG))


def test_a_local_layers_own_mask_is_read_and_no_other():
    model, ids = imkern.apply(tiny_model("modernbert"), CONFIG), batch_of(7)["input_ids"]
    assert torch.equal(model(ids, position_ids=torch.arange(7)[None])[0], model(ids)[0])
    wider = torch.ones(1, 1, 7, 7, dtype=torch.bool).triu(-3).tril(3)
    with pytest.raises(ValueError, match="more than mark padding"):
        model(ids, {"full_attention": None, "sliding_attention": wider})
