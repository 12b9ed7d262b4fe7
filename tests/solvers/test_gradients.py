"""The hand-written passes against the eager definition, on small models."""

import itertools
from dataclasses import replace

import pytest
import torch

import imkern
from imkern import IMConfig
from imkern.on_torch.kernels.torch.dropout import mask as dropout_mask
from imkern.on_torch.reference import eager_connections
from imkern.on_transformers.patch import fuse_stock_layers
from imkern.runtime.blocks.block import ATTENTION_SITE, FEED_FORWARD_SITE, PROBABILITY_SITE
from imkern.runtime.contract import Dropout
from imkern.runtime.folders.families import encoder_layers
from tests.judging import MODEL, SLOW, assert_as_accurate, assert_exact
from tests.support import (
    BLOCK_FAMILIES,
    batch_of,
    clone,
    outputs_and_gradients,
    reference,
    tiny_layer,
    tiny_model,
)

SETTINGS = {
    "capped": IMConfig(solver="polyak", steps=2),
    "polyak": IMConfig(solver="polyak", steps=3, lr=0.1),
    "paper": IMConfig.paper(steps=2),
    "equation9": IMConfig.equation9(steps=2),
    "explicit": IMConfig.explicit(),
    "gradient": IMConfig(solver="gradient", lr=0.005, steps=2),
    "uncapped": IMConfig(solver="polyak", lr=10, step_size=0.3, phi="layer", steps=2),
    "anderson": IMConfig(solver="anderson", steps=6),
    "anderson_first_order": IMConfig(solver="anderson", steps=2, backward="first_order"),
    "first_order": IMConfig(solver="polyak", backward="first_order", steps=2),
}


def fused(model, batch, config, backend, **options):
    model = imkern.apply(clone(model, backend.device), config, backend.name, **options)
    return outputs_and_gradients(model, batch)


@pytest.mark.parametrize("recompute", [True, False], ids=["recompute", "keep"])
@pytest.mark.parametrize("config", SETTINGS.values(), ids=SETTINGS)
def test_outputs_and_gradients_in_fp64(backend, config, recompute):
    if backend.interpreted and recompute and config != SETTINGS["polyak"] and not SLOW:
        pytest.skip("recomputing launches the same kernels: set IMKERN_SLOW=1")
    model, batch = tiny_model(layers=1), batch_of(4, 2)
    got = fused(model, batch, config, backend, recompute=recompute)
    assert_exact(got, reference(model, batch, config))


@pytest.mark.parametrize(
    ("name", "recompute"),
    [("polyak", True), ("paper", False), ("anderson_first_order", False), ("anderson", True)],
)
def test_the_pre_norm_block_in_fp64(backend, name, recompute):
    """The first layer is global and lacks a norm. The second is local, and this one has biases."""
    biases = dict.fromkeys(("attention_bias", "mlp_bias", "norm_bias"), recompute)
    model, batch, config = tiny_model("modernbert", **biases), batch_of(5, 1), SETTINGS[name]
    config = replace(config, steps=1) if backend.interpreted else config
    got = fused(model, batch, config, backend, recompute=recompute)
    # Its rotary angles are fp32, and each device rounds them in its own way.
    assert_exact(got, reference(model.to(backend.device), batch, config))


def test_any_bias_may_be_missing(backend):
    model, batch, config = (
        tiny_model(layers=1),
        batch_of(3),
        IMConfig(solver="polyak", steps=1, lr=0.1),
    )
    layer = model.encoder.layer[0]
    layer.attention.self.key.bias = layer.output.dense.bias = layer.output.LayerNorm.bias = None
    assert_exact(fused(model, batch, config, backend), reference(model, batch, config))


@pytest.mark.parametrize("family", BLOCK_FAMILIES)
@pytest.mark.parametrize("dtype", [torch.float32, torch.bfloat16, torch.float16], ids=str)
def test_low_precision_is_as_accurate_as_eager(backend, dtype, family):
    model = tiny_layer(family, dtype=dtype, hidden=64, inner=128).to(backend.device)
    batch, config = batch_of(9, 5), IMConfig(solver="polyak", steps=2, lr=0.1)
    got = fused(model, batch, config, backend)
    assert all(tensor.dtype == dtype for tensor in got.values())
    truth = reference(clone(model, torch.float64), batch, config)
    assert_as_accurate(got, reference(model, batch, config), truth, MODEL)


@pytest.mark.parametrize("recompute", [True, False], ids=["recompute", "keep"])
def test_a_wide_layer_on_the_cpu_is_right_for_few_tokens_and_for_many(recompute):
    """On Zen, only the larger batch's backward pass takes Winograd's rule."""
    model = tiny_model(dtype=torch.float32, layers=1, hidden=256, inner=256)
    config, outputs = IMConfig(solver="polyak", steps=2), []
    connected = imkern.apply(clone(model), config, "cpu", recompute=recompute)
    large = batch_of(9, 45)
    for batch in {name: values[:1, :9] for name, values in large.items()}, large:
        got = outputs_and_gradients(connected, batch)
        truth = reference(clone(model, torch.float64), batch, config)
        assert_as_accurate(got, reference(model, batch, config), truth, MODEL)
        outputs.append(got["output"][:9])
    assert torch.equal(*outputs)


@pytest.mark.parametrize(("tokens", "bf16"), [(40, True), (200, False)], ids=["bf16", "fp32"])
def test_a_small_loss_costs_the_gradients_of_a_wide_layer_no_bit(tokens, bf16):
    """Tangents shrink with the loss and activations do not, so no product may scale them as one."""
    model = tiny_model(dtype=torch.float32, layers=1, hidden=256, inner=256)
    imkern.apply(model, IMConfig(solver="polyak", steps=2), "cpu")
    with torch.autocast("cpu", torch.bfloat16, enabled=bf16):
        output = model(**batch_of(*[tokens // 8] * 8))[0]
    probe, weights = torch.randn_like(output), [*model.encoder.parameters()]
    large, small = (
        torch.autograd.grad(output, weights, size * probe, retain_graph=True)
        for size in (1, 2**-20)
    )
    torch.testing.assert_close([2**20 * own for own in small], [*large], rtol=0, atol=0)


@pytest.mark.parametrize("dtype", [torch.bfloat16, torch.float16], ids=str)
def test_autocast_with_fp32_weights(backend, dtype):
    model = tiny_model(dtype=torch.float32, layers=1, hidden=64, inner=128).to(backend.device)
    batch, config = batch_of(9, 5), IMConfig(solver="polyak", steps=2, lr=0.1)
    with torch.autocast(backend.device, dtype):
        got, eager = fused(model, batch, config, backend), reference(model, batch, config)
    truth = reference(clone(model, torch.float64), batch, config)
    assert all(tensor.dtype == torch.float32 for tensor in got.values())
    assert_as_accurate(got, eager, truth, MODEL)
    assert not torch.allclose(got["output"], fused(model, batch, config, backend)["output"])


@pytest.mark.parametrize("family", BLOCK_FAMILIES)
def test_a_stock_layer_runs_as_a_block(backend, family):
    model, batch = tiny_model(family).to(backend.device), batch_of(5, 2)
    expected = outputs_and_gradients(clone(model), batch)
    with fuse_stock_layers(model, backend.name):
        assert "fused" in repr(model)
        assert_exact(outputs_and_gradients(model, batch), expected)
    assert "fused" not in repr(model)


def test_without_steps_the_increment_is_the_stock_model(backend):
    model, batch = tiny_model(), batch_of(4, 2)
    got = fused(model, batch, IMConfig(solver="polyak", steps=0), backend)
    assert_exact(got, outputs_and_gradients(model, batch))


@pytest.mark.parametrize(
    ("family", "recompute"), [("bert", True), ("bert", False), ("modernbert", True)]
)
def test_dropout_matches_the_reference_given_the_same_masks(
    backend, family, recompute, monkeypatch
):
    lengths, p, seed = (5, 3), 0.25, torch.tensor([(1 << 62) + 12345])
    model = tiny_layer(family, dropout=p).train()
    model.set_attn_implementation("eager")
    model.embeddings.eval()
    monkeypatch.setattr(
        torch.nn.functional, "softmax", lambda x, dim, **_: x.softmax(dim)
    )  # not fp32
    batch, config = batch_of(*lengths), IMConfig(solver="polyak", steps=2, lr=0.1)
    monkeypatch.setattr(torch, "randint", lambda *_, device: seed.to(device))
    got = fused(model, batch, config, backend, recompute=recompute)

    rows = torch.tensor([0, lengths[0]])[:, None] + torch.arange(max(lengths))
    rows, heads, seed, model = (
        one.to(backend.device) for one in (rows, torch.arange(2), seed, model)
    )
    sites = itertools.cycle([PROBABILITY_SITE, ATTENTION_SITE, FEED_FORWARD_SITE])

    def dropout(x, p, training, inplace=False):
        if not training:
            return x
        where, head = (rows[:, None], heads[:, None]) if x.dim() == 4 else (rows, 0)
        return x * dropout_mask(Dropout(p, seed, next(sites)), where, x.shape[-1], x.dtype, head)

    monkeypatch.setattr(torch.nn.functional, "dropout", dropout)
    assert_exact(got, reference(model, batch, config))


def test_dropout_follows_torchs_seed_and_the_mode():
    model, batch = (
        imkern.apply(tiny_model(dropout=0.1), IMConfig(solver="polyak")).train(),
        batch_of(5, 3),
    )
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
        reference(model, batch, IMConfig(solver="polyak", steps=1, lr=0.1))
    assert torch.equal(zeros[0], zeros[1])
    assert not torch.equal(zeros[1], zeros[2])


def test_fine_tuning_follows_the_references_loss_curve(backend):
    steps = 5 if backend.interpreted else 30
    stock = tiny_model(head="AutoModelForSequenceClassification", dtype=torch.float32, layers=1)
    stock.classifier.requires_grad_(False)  # so that the encoder does the learning
    stock.dropout.p, config = 0.0, IMConfig(solver="polyak", steps=2, lr=0.1)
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
