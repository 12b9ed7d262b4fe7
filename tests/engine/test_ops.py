"""The `torch.library` op, and the ways that autograd gets used."""

from collections import Counter
from dataclasses import replace
from typing import NamedTuple

import pytest
import torch
from torch.autograd import forward_ad

import imkern
from imkern import IMConfig
from imkern.on_torch.autograd import memory, ops
from imkern.on_torch.autograd.layer import Layer
from imkern.on_torch.kernels.blas import BlasProduct
from imkern.on_transformers.parts import read_layer
from imkern.runtime.blocks.block import Packing
from imkern.runtime.contract import Rotary, Sequences
from imkern.runtime.folders.families import FAMILIES, encoder_layers
from imkern.runtime.solvers import solver_for
from imkern.tools.bench.floor import count_passes
from tests.judging import SLOW, assert_exact
from tests.support import (
    BLOCK_FAMILIES,
    batch_of,
    clone,
    outputs_and_gradients,
    reference,
    tiny_layer,
    tiny_model,
)

CONFIG = IMConfig(solver="polyak", steps=2, lr=0.1)
TOKENS, VERBS = 3, ("apply", "transpose", "accumulate")
SAVES = ["iterates", "everything"]


class Call(NamedTuple):
    layer: Layer
    packing: Packing
    seed: torch.Tensor | None
    save: str

    def __call__(self, x, *weights):
        each = iter(weights)
        layer = replace(
            self.layer, tensors=[t if t is None else next(each) for t in self.layer.tensors]
        )
        return ops.run(layer, x, self.packing, recompute=self.save == "iterates", seed=self.seed)


def arguments(
    backend, dtype=torch.float64, *, family="bert", offsets=(0, 2, 2, 3), save="iterates", **config
):
    """A layer with dropout, as a function of x and its weights, and those."""
    model = tiny_layer(family, dtype=dtype, hidden=8, heads=1, inner=12, dropout=0.2)
    module, tokens = encoder_layers(model.to(backend.device).train())[0], offsets[-1]
    solver = solver_for(IMConfig(**{"solver": "polyak", "steps": 1} | config))
    layer = read_layer(module, FAMILIES[family].paths, 1, solver, backend.name)
    x = torch.randn(tokens, 8, dtype=dtype, device=backend.device, requires_grad=True)
    angles = torch.randn(tokens, 4, dtype=torch.promote_types(dtype, torch.float32)).to(x.device)
    packing = Packing(
        Sequences(backend.put(torch.tensor(offsets)), tokens, 4),
        torch.arange(tokens, device=x.device),
        {layer.settings.rotary: Rotary(angles.cos(), angles.sin())},
    )
    call = Call(layer, packing, backend.put(torch.tensor([77])), save)
    return call, x, [t for t in layer.tensors if t is not None]


@pytest.mark.parametrize("save", SAVES)
@pytest.mark.parametrize(
    ("dtype", "family"),
    [(torch.float32, "bert"), (torch.bfloat16, "bert"), (torch.bfloat16, "modernbert")],
    ids=str,
)
def test_opcheck(backend, save, dtype, family):
    if (backend.name, save) == ("torch", "everything") and not SLOW:
        pytest.skip("the other back ends save the same tensors: set IMKERN_SLOW=1")
    solver = "polyak" if dtype == torch.bfloat16 or save == "everything" else "anderson"
    (layer, packing, seed, _), x, weights = arguments(backend, dtype, family=family, solver=solver)
    checks = {"test_utils": ("test_schema", "test_faketensor")} if backend.interpreted else {}
    given = ops.Arguments(*ops.arguments(layer, x, packing, seed, save))
    torch.library.opcheck(ops.forward, tuple(given), **checks)
    given = given._replace(x=x.detach(), weights=[w.detach() for w in weights])
    (h, saved), trainable = ops.forward(*given), [True, False] * (len(weights) // 2)
    torch.library.opcheck(ops.backward, (h, saved, trainable, *given), **checks)


@pytest.mark.parametrize(
    ("solver", "family"), [("polyak", "bert"), ("gradient", "bert"), ("polyak", "modernbert")]
)
def test_gradcheck(backend, solver, family):
    steps, lr = 1 if backend.interpreted else 2, 1.0 if solver == "polyak" else 0.01
    call, x, weights = arguments(backend, family=family, solver=solver, steps=steps, lr=lr)
    inputs, joined = (x, *weights), torch.nn.utils.parameters_to_vector([x, *weights])

    def of_one_vector(joined):  # along one direction, which costs two calls for each input
        parts = joined.split([tensor.numel() for tensor in inputs])
        return call(*map(torch.Tensor.view_as, parts, inputs))

    assert torch.autograd.gradcheck(of_one_vector, joined, fast_mode=backend.name != "cpu")


def test_inference_mode_and_no_grad_give_the_same_output(backend):
    model = imkern.apply(tiny_model(layers=1).to(backend.device), CONFIG, backend.name)
    batch = backend.put(batch_of(3, 2))
    expected = model(**batch)[0]
    for mode in (torch.no_grad, torch.inference_mode):
        with mode():
            assert torch.equal(model(**batch)[0], expected)


@pytest.mark.parametrize("recompute", [True, False])
@pytest.mark.parametrize("frozen", [True, False])
def test_a_second_derivative_is_refused(recompute, frozen):
    model = imkern.apply(tiny_model(), CONFIG, recompute=recompute).requires_grad_(not frozen)
    x = torch.randn(1, 3, 24, dtype=torch.float64, requires_grad=True)
    # The cubic term gives autograd another path, along which a wrong answer could come back.
    loss = model.encoder.layer[0](x)[..., 0].sum() + x.pow(3).sum()
    (grad,) = torch.autograd.grad(loss, x, create_graph=True)
    with pytest.raises(RuntimeError, match="differentiated once"):
        torch.autograd.grad(grad.square().sum(), x)


@pytest.mark.parametrize("frozen", [True, False])
def test_forward_mode_is_refused(frozen):
    layer = imkern.apply(tiny_model(), CONFIG).requires_grad_(not frozen).encoder.layer[0]
    x = torch.randn(1, 3, 24, dtype=torch.float64)
    with forward_ad.dual_level(), pytest.raises(RuntimeError, match="forward-mode"):
        layer(forward_ad.make_dual(x, x))
    with pytest.raises(RuntimeError, match="forward-mode"):
        torch.func.jvp(layer, (x,), (x,))


@pytest.mark.parametrize("attention", ["eager", "sdpa"])
def test_trains_under_each_attention_setting(attention):
    model, batch, config = (
        tiny_model(),
        batch_of(4, 2),
        IMConfig(solver="polyak", layers=[1], steps=2, lr=0.1),
    )
    model.set_attn_implementation(attention)
    got = outputs_and_gradients(imkern.apply(clone(model), config), batch)
    assert_exact(got, reference(model, batch, config))


@pytest.mark.parametrize(
    "frozen", ["embeddings", "layer.0", "embeddings layer.0", "key .bias", "value.weight LayerNorm"]
)
def test_frozen_weights_leave_the_others_gradients_right(frozen):
    model, batch = tiny_model(), batch_of(4, 2)
    for name, weight in model.named_parameters():
        weight.requires_grad_(not any(part in name for part in frozen.split()))
    got = outputs_and_gradients(imkern.apply(clone(model), CONFIG), batch)
    assert_exact(got, reference(model, batch, CONFIG))


@pytest.fixture
def products(monkeypatch):
    """Multiply-adds of each verb on the `torch` back end, for each of TOKENS."""
    work = Counter()

    def counted(verb):
        original = getattr(BlasProduct, verb)

        def call(self, first, *args, **kwargs):
            weight, rows = (first, args[0]) if verb == "accumulate" else (self.weight, first)
            work[verb] += weight.numel() * len(rows) / TOKENS
            work["products that accumulate"] += verb == "accumulate"
            return original(self, first, *args, **kwargs)

        return call

    for verb in VERBS:
        monkeypatch.setattr(BlasProduct, verb, counted(verb))
    return work


def test_frozen_weights_cost_no_product(products):
    model = imkern.apply(tiny_model(layers=1), CONFIG, "torch").requires_grad_(False)
    value = model.encoder.layer[0].attention.self.value.weight.requires_grad_()
    outputs_and_gradients(model, batch_of(TOKENS))
    assert products["accumulate"] == (1 + 2 * CONFIG.steps) * value.numel()
    assert products["products that accumulate"] == 2  # one for activations, one for tangents


@pytest.mark.parametrize(
    ("settings", "recompute", "total"),
    [
        ({}, True, 44),
        ({}, False, 33),
        ({"backward": "first_order"}, True, 14),
        ({"solver": "anderson"}, True, 15),
    ],
)
def test_a_training_step_runs_the_passes_that_the_floor_counts(
    products, settings, recompute, total
):
    config = IMConfig(**{"solver": "polyak"} | settings)
    model = imkern.apply(tiny_model(layers=1), config, "torch", recompute=recompute)
    outputs_and_gradients(model, batch_of(TOKENS))
    size = sum(weight.numel() for weight in model.encoder.parameters() if weight.dim() == 2)
    passes = {verb: products[verb] / size for verb in VERBS}
    assert passes == count_passes(config, 1, training=True, recompute=recompute)
    assert sum(passes.values()) == total


def test_recomputing_saves_one_hidden_state_for_each_step():
    def saved_elements(steps):
        layer = imkern.apply(
            tiny_model(), IMConfig(solver="polyak", steps=steps), recompute=True
        ).encoder.layer[0]
        sizes = []
        with torch.autograd.graph.saved_tensors_hooks(lambda t: sizes.append(t.numel()), id):
            layer(torch.randn(2, 7, 24, dtype=torch.float64))
        return sum(sizes)

    assert saved_elements(5) - saved_elements(2) == 3 * 2 * 7 * 24


def test_by_default_the_layers_that_fit_keep_their_activations(monkeypatch):
    model, batch = tiny_model(layers=3), batch_of(7, 4)

    def saved_bytes(recompute):
        sizes = []
        with torch.autograd.graph.saved_tensors_hooks(lambda t: sizes.append(t.nbytes), id):
            imkern.apply(model, CONFIG, recompute=recompute)(**batch)
        return sum(sizes)

    least, most = saved_bytes(True), saved_bytes(False)
    assert saved_bytes(None) == most
    each = (most - least) // 3 + CONFIG.steps * 11 * 24 * 8  # with the iterates, which it replaces
    for layers in (0, 2):
        monkeypatch.setattr(memory, "budget", lambda device, room=(layers + 1) * each - 1: room)
        assert saved_bytes(None) == least + layers * (most - least) // 3


@pytest.mark.parametrize("reentrant", [True, False])
def test_gradient_checkpointing_redraws_the_same_dropout(reentrant):
    model, batch = imkern.apply(tiny_model(dropout=0.1), CONFIG).train(), batch_of(4, 2)
    model.embeddings.requires_grad_(False)
    checkpointed, calls = clone(model), []
    checkpointed.gradient_checkpointing_enable({"use_reentrant": reentrant})
    layer = checkpointed.encoder.layer[0]
    checkpoint = layer._gradient_checkpointing_func
    layer._gradient_checkpointing_func = lambda *a: calls.append(1) or checkpoint(*a)
    results = []
    for one in (checkpointed, model):
        torch.manual_seed(3)
        results.append(outputs_and_gradients(one, batch))
    assert calls == [1]
    assert_exact(*results)


@pytest.mark.parametrize("family", BLOCK_FAMILIES)
@pytest.mark.parametrize("save", SAVES)
def test_backward_twice_overwrites_nothing(backend, save, family):
    call, x, weights = arguments(backend, family=family, save=save)
    h = call(x, *weights)
    dh = torch.randn_like(h)
    before = [t.detach().clone() for t in (x, h, dh, *weights)]
    first, second = (torch.autograd.grad(h, [x, *weights], dh, retain_graph=True) for _ in range(2))
    assert all(map(torch.equal, first, second))
    assert all(map(torch.equal, before, (x, h, dh, *weights)))


def misaligned(t):
    return t.new_empty(t.numel() + 1)[1:].view(t.shape).copy_(t)


def strided(t):
    return torch.stack([t, t], -1)[..., 0]


def column_major(t):
    return t.t().contiguous().t()


@pytest.mark.parametrize("disguise", [misaligned, strided, column_major])
def test_memory_layout_makes_no_difference(backend, disguise):
    call, x, weights = arguments(backend)
    dh = torch.randn_like(x[0]).expand_as(x)

    def results(x, weights, dh):
        h = call(x, *weights)
        dx, *dweights = torch.autograd.grad(h, [x, *weights], dh)
        return {"h": h, "dx": dx, "dweights": torch.cat([grad.flatten() for grad in dweights])}

    odd_x, *odd_weights = (disguise(t.detach()).requires_grad_() for t in (x, *weights))
    assert_exact(results(odd_x, odd_weights, dh), results(x, weights, dh.contiguous()))


def test_more_than_65535_sequences(backend):
    if backend.interpreted:
        pytest.skip("too many programs for the interpreter: test_triton.py checks the grids")
    (layer, packing, *_), x, _ = arguments(backend, offsets=range(0, 140_001, 2))
    layer = replace(layer, settings=layer.settings._replace(dropouts=(0.0,) * 3))
    h = ops.run(layer, x, packing)
    last = ops.run(layer, x[-2:], Packing(Sequences(packing.sequences.offsets[:2], 2, 4)))
    assert_exact({"h": h[-2:]}, {"h": last})


@pytest.mark.parametrize(
    ("change", "message"),
    [
        (lambda x, tensors: (x, tensors[:-1]), "16 tensors"),
        (lambda x, tensors: (x, [None, *tensors[1:]]), "query.weight is missing"),
        (lambda x, tensors: (x[:, :4], tensors), "query.weight has the shape"),
        (lambda x, t: (x, [*t[:-1], t[-1].to("meta")]), "output_norm.bias is on meta"),
    ],
)
def test_weights_that_do_not_fit_are_refused(backend, change, message):
    call, x, _ = arguments(backend)
    x, tensors = change(x, call.layer.tensors)
    with pytest.raises(ValueError, match=message):
        ops.run(replace(call.layer, tensors=tensors), x, call.packing)
