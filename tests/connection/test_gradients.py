"""The hand-written passes against the eager definition, on small models."""

import itertools

import pytest
import torch

import imkern
from imkern import IMConfig
from imkern.connection.layer import ATTENTION_SITE, OUTPUT_SITE, PROBABILITY_SITE
from imkern.kernels.contract import Dropout
from imkern.kernels.torch.dropout import mask as dropout_mask
from imkern.models.families import encoder_layers
from imkern.reference import eager_connections
from tests.support import (
    MODEL,
    assert_as_accurate,
    assert_exact,
    batch_of,
    clone,
    outputs_and_gradients,
    reference,
    tiny_model,
)

SETTINGS = {
    "default": IMConfig(steps=2),
    "polyak": IMConfig(steps=3, lr=0.1),
    "paper": IMConfig.paper(steps=2),
    "equation9": IMConfig.equation9(steps=2),
    "explicit": IMConfig.explicit(),
    "gradient": IMConfig(solver="gradient", lr=0.005, steps=2),
    "uncapped": IMConfig(lr=10, step_size=0.3, phi="layer", steps=2),
    "anderson": IMConfig(solver="anderson", steps=6),
    "anderson_first_order": IMConfig(solver="anderson", steps=2, backward="first_order"),
    "first_order": IMConfig(backward="first_order", steps=2),
}


def fused(model, batch, config, backend, **options):
    model = imkern.apply(clone(model, backend.device), config, backend.name, **options)
    return outputs_and_gradients(model, batch)


@pytest.mark.parametrize("recompute", [True, False], ids=["recompute", "keep"])
@pytest.mark.parametrize("config", SETTINGS.values(), ids=SETTINGS)
def test_outputs_and_gradients_in_fp64(backend, config, recompute):
    model, batch = tiny_model(layers=1), batch_of(4, 2)
    got = fused(model, batch, config, backend, recompute=recompute)
    assert_exact(got, reference(model, batch, config))


@pytest.mark.parametrize("dtype", [torch.float32, torch.bfloat16, torch.float16], ids=str)
def test_low_precision_is_as_accurate_as_eager(backend, dtype):
    model = tiny_model(dtype=dtype, layers=1, hidden=64, inner=128).to(backend.device)
    batch, config = batch_of(9, 5), IMConfig(steps=2, lr=0.1)
    got = fused(model, batch, config, backend)
    assert all(tensor.dtype == dtype for tensor in got.values())
    truth = reference(clone(model, torch.float64), batch, config)
    assert_as_accurate(got, reference(model, batch, config), truth, MODEL)


@pytest.mark.parametrize("dtype", [torch.bfloat16, torch.float16], ids=str)
def test_autocast_with_fp32_weights(backend, dtype):
    model = tiny_model(dtype=torch.float32, layers=1, hidden=64, inner=128).to(backend.device)
    batch, config = batch_of(9, 5), IMConfig(steps=2, lr=0.1)
    with torch.autocast(backend.device, dtype):
        got, eager = fused(model, batch, config, backend), reference(model, batch, config)
    truth = reference(clone(model, torch.float64), batch, config)
    assert all(tensor.dtype == torch.float32 for tensor in got.values())
    assert_as_accurate(got, eager, truth, MODEL)
    assert not torch.allclose(got["output"], fused(model, batch, config, backend)["output"])


def test_without_steps_the_increment_is_the_stock_model(backend):
    model, batch = tiny_model(), batch_of(4, 2)
    got = fused(model, batch, IMConfig(steps=0), backend)
    assert_exact(got, outputs_and_gradients(model, batch))


@pytest.mark.parametrize("recompute", [True, False], ids=["recompute", "keep"])
def test_dropout_matches_the_reference_given_the_same_masks(backend, recompute, monkeypatch):
    lengths, p, seed = (5, 3), 0.25, torch.tensor([(1 << 62) + 12345])
    model = tiny_model(layers=1, dropout=p).train()
    model.set_attn_implementation("eager")
    model.embeddings.dropout.eval()
    batch, config = batch_of(*lengths), IMConfig(steps=2, lr=0.1)
    monkeypatch.setattr(torch, "randint", lambda *_, device: seed.to(device))
    got = fused(model, batch, config, backend, recompute=recompute)

    rows = torch.tensor([0, lengths[0]])[:, None] + torch.arange(max(lengths))
    sites = itertools.cycle([PROBABILITY_SITE, ATTENTION_SITE, OUTPUT_SITE])

    def dropout(x, p, training, inplace=False):
        if not training:
            return x
        where, head = (rows[:, None], torch.arange(2)[:, None]) if x.dim() == 4 else (rows, 0)
        return x * dropout_mask(Dropout(p, seed, next(sites)), where, x.shape[-1], x.dtype, head)

    monkeypatch.setattr(torch.nn.functional, "dropout", dropout)
    assert_exact(got, reference(model, batch, config))


def test_dropout_follows_torchs_seed_and_the_mode():
    model, batch = imkern.apply(tiny_model(dropout=0.1)).train(), batch_of(5, 3)
    model.embeddings.dropout.eval()

    def output(seed):
        torch.manual_seed(seed)
        return model(**batch)[0]

    assert torch.equal(output(1), output(1))
    assert not torch.equal(output(1), output(2))
    model.eval()
    assert torch.equal(output(1), output(2))


def test_the_reference_shares_one_mask_between_its_steps():
    model, batch = tiny_model(layers=1, dropout=0.5).train(), batch_of(5)
    zeros = []
    model.encoder.layer[0].output.dropout.register_forward_hook(
        lambda module, args, output: zeros.append(output == 0)
    )
    for _ in range(2):
        reference(model, batch, IMConfig(steps=1, lr=0.1))
    assert torch.equal(zeros[0], zeros[1])
    assert not torch.equal(zeros[1], zeros[2])


def test_fine_tuning_follows_the_references_loss_curve(backend):
    steps = 5 if backend.interpreted else 30
    stock = tiny_model(head="AutoModelForSequenceClassification", dtype=torch.float32, layers=1)
    stock.classifier.requires_grad_(False)  # so that the encoder does the learning
    stock.dropout.p, config = 0.0, IMConfig(steps=2, lr=0.1)
    batch = backend.put(batch_of(3, 2) | {"labels": torch.tensor([0, 1])})

    def curve(model):
        optimizer, losses = torch.optim.SGD(model.train().parameters(), lr=0.03), []
        for _ in range(steps):
            optimizer.zero_grad()
            losses.append(model(**batch).loss)
            losses[-1].backward()
            optimizer.step()
        return torch.stack(losses).detach()

    got = curve(imkern.apply(clone(stock, backend.device), config, backend.name))
    with eager_connections(encoder_layers(stock), batch["attention_mask"], config):
        expected = curve(stock.to(backend.device))
    assert got[-1] < 0.8 * got[0]
    torch.testing.assert_close(got, expected, rtol=1e-4, atol=0)
