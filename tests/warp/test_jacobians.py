"""Factors and their products, against a backward pass for each row."""

from dataclasses import replace

import numpy as np
import pytest
import torch

import imkern
from imkern import IMConfig
from imkern.on_torch.reference import eager_connections
from imkern.on_torch.reference.warp import gap_of, solve_primal
from imkern.on_transformers.live import LiveClassifier
from imkern.runtime import backends
from imkern.runtime.folders.families import encoder_layers
from imkern.runtime.predict.decisions import Decision, rival_gaps
from imkern.tools.warp.linearise import factors as factors_module
from imkern.tools.warp.linearise import survey
from imkern.tools.warp.linearise.factors import Factors
from imkern.tools.warp.problem import edit_of
from imkern.tools.warp.solve import box, qp
from imkern.tools.warp.solve.metric import Metric
from imkern.tools.warp.structure import matrix, trace
from tests.judging import CPU, assert_exact, error
from tests.support import SERVED_FAMILIES, clone, sentences, tiny_classifier
from tests.warp.cases import INNER, TOKENIZER, classifier_of, encoded, gaps_of

TEXTS = sentences(5)
LABELS = torch.tensor([0, 1, 2, 1, 0])


def ours(model, layer, backend="cpu"):
    classifier = LiveClassifier(model, TOKENIZER)
    tokens = classifier.encoder.tokens([(text,) for text in TEXTS])
    edit = edit_of(classifier, trace(classifier, tokens[0]), layer, backend)
    rows, logits = edit.add([Decision((window,)) for window in tokens])
    return edit.factors(rows, LABELS, rival_gaps(logits, LABELS).argmin(1))


def formed(factors):
    return factors.project(torch.eye(factors.e.shape[1]).to(factors.e))


def by_rows(model, layers, config=None):
    """Each layer's Jacobians, from one backward pass for each row."""
    modules, found = [model.get_submodule(layer) for layer in layers], []
    for text, label in zip(TEXTS, LABELS.tolist(), strict=True):
        batch = encoded(model, {"text": text})
        stack = encoder_layers(model) if config else []
        with eager_connections(stack, batch["attention_mask"], config or IMConfig(solver="polyak")):
            gap = gap_of(model(**batch).logits[0], label)
            found.append(torch.autograd.grad(gap, [module.weight for module in modules]))
    return {
        layer: torch.stack(rows) if isinstance(module, torch.nn.Linear) else torch.stack(rows).mT
        for layer, module, *rows in zip(layers, modules, *found, strict=True)
    }


@pytest.mark.parametrize(
    "family", ["bert", "distilbert", "modernbert", "deberta-v2", "gpt2", "qwen2"]
)
def test_every_linear_of_a_stock_model(family):
    model = classifier_of(family, 3).double()
    classifier = LiveClassifier(model, TOKENIZER)
    layers = trace(classifier, classifier.encoder.tokens([("a film",)])[0]).linears
    assert len(layers) >= 9
    for layer, truth in by_rows(model, layers).items():
        got = formed(ours(model, layer))
        assert got.shape[1:] == matrix(model.get_submodule(layer)).shape
        assert_exact({layer: got}, {layer: truth})


def surveyed(model):
    classifier = LiveClassifier(model, TOKENIZER)
    tokens = classifier.encoder.tokens([(text,) for text in TEXTS])
    structure, decisions = trace(classifier, tokens[0]), [Decision((own,)) for own in tokens]
    rivals = rival_gaps(torch.from_numpy(classifier.decide(decisions)), LABELS).argmin(1)
    whole = survey.Survey(classifier, structure, "cpu")
    return dict(whole.jacobians(structure.linears, decisions, LABELS, rivals))


def only_on_kernels(model, monkeypatch):
    """From now on, no layer of its class may run as modules, but for the trace of its structure."""
    layer = encoder_layers(model)[0]
    kind = getattr(layer, "stock_class", type(layer))
    stock = kind.forward

    def forward(layer, *args, **kwargs):
        assert not torch.is_grad_enabled(), "a layer ran by autograd"
        return stock(layer, *args, **kwargs)

    monkeypatch.setattr(kind, "forward", forward)


@pytest.mark.parametrize("family", [*SERVED_FAMILIES, "gpt2"])
def test_one_pass_on_the_kernels_gives_every_linears_jacobians(family, monkeypatch):
    monkeypatch.setattr(survey, "_MOST_TERMS", 1000)
    model = classifier_of(family, 3).double()
    truth = by_rows(model, [*surveyed(model)])
    if family != "gpt2":
        only_on_kernels(model, monkeypatch)
    got = {layer: formed(factors) for layer, factors in surveyed(model).items()}
    assert max(error(got[layer], truth[layer]) for layer in truth) < 1e-5  # some softmax is fp32


@pytest.mark.parametrize("config", [None, IMConfig(solver="polyak", steps=2, lr=0.1)])
def test_debertas_keys_and_queries_that_project_its_positions_too(config, monkeypatch):
    stock = tiny_classifier("deberta-v2", 3, torch.float64, share_att_key=True)
    layers = [f"deberta.encoder.layer.0.attention.self.{name}_proj" for name in ("query", "key")]
    truth = by_rows(stock, layers, config)
    only_on_kernels(model := imkern.apply(clone(stock), config) if config else stock, monkeypatch)
    assert_exact({layer: formed(ours(model, layer)) for layer in layers}, truth)


@pytest.mark.parametrize("dtype", [torch.bfloat16, torch.float16])
def test_a_16_bit_models_jacobians_come_from_the_kernels(dtype, monkeypatch):
    model = tiny_classifier("bert", 3, dtype)
    truth = by_rows(clone(model).double(), [INNER])[INNER]
    only_on_kernels(model, monkeypatch)
    assert error(formed(ours(model, INNER)), truth) < 4 * torch.finfo(dtype).eps


def test_a_survey_keeps_each_rows_largest_terms(monkeypatch):
    model, layer = tiny_classifier("bert", 3, torch.float64), "bert.encoder.layer.0.output.dense"
    whole = surveyed(model)[layer]
    monkeypatch.setattr(survey, "_MOST_TERMS", 2)
    sizes = [own.e.norm(dim=1) * own.v.norm(dim=1) for own in (whole, surveyed(model)[layer])]
    rows = sizes[0].split(whole.segments.offsets.diff().tolist())
    assert torch.equal(torch.cat([row.topk(2).values for row in rows]), sizes[1])


@pytest.mark.parametrize(
    ("family", "config"),
    [
        ("bert", IMConfig(solver="polyak", steps=2, lr=0.1)),
        ("bert", IMConfig.equation9(steps=2, layers=[0])),
        ("bert", IMConfig.explicit()),
        ("bert", IMConfig(solver="anderson", step_size=0.2, steps=40)),
        ("modernbert", IMConfig(solver="polyak", steps=1, lr=0.1)),
        ("deberta-v2", IMConfig(solver="polyak", steps=2, lr=0.1)),
    ],
    ids=["polyak", "equation9", "explicit", "anderson", "modernbert", "deberta"],
)
def test_every_linear_inside_a_connection(family, config):
    attention = "sdpa" if family == "modernbert" else "eager"  # its eager softmax is in fp32
    stock = tiny_classifier(family, 3, torch.float64, attn_implementation=attention)
    model = imkern.apply(clone(stock), config)
    linears = [n for n, m in stock.named_modules() if isinstance(m, torch.nn.Linear)]
    layers = [name for name in linears if "layer.1" not in name or "intermediate" in name]
    got = {layer: formed(ours(model, layer)) for layer in layers}
    assert_exact(got, by_rows(stock, layers, config))


def test_a_first_order_model_gets_its_true_jacobian():
    stock = tiny_classifier("bert", 3, torch.float64, attn_implementation="eager")
    model = imkern.apply(
        clone(stock), IMConfig(solver="polyak", steps=2, lr=0.1, backward="first_order")
    )
    truth = by_rows(stock, [INNER], IMConfig(solver="polyak", steps=2, lr=0.1))
    assert_exact({INNER: formed(ours(model, INNER))}, truth)


@pytest.mark.parametrize("layer", [INNER, "bert.encoder.layer.0.attention.self.key"])
def test_a_few_anderson_steps_get_their_own_derivative(layer):
    """By central differences. The implicit gradient is far from it, since they do not converge."""
    model = imkern.apply(tiny_classifier("bert", 3, torch.float64), IMConfig(solver="anderson"))
    rows = [{"text": text, "label": int(y)} for text, y in zip(TEXTS, LABELS, strict=True)]
    weight = model.get_submodule(layer).weight.data
    got = ours(model, layer).dots(change := torch.randn_like(weight))
    weight += 1e-7 * change
    above = gaps_of(model, rows)
    weight -= 2e-7 * change
    assert error(got, (above - gaps_of(model, rows)) / 2e-7) < 1e-6


def random_factors(backend, terms, out=7, width=26):
    owner = torch.arange(len(terms)).repeat_interleave(torch.tensor(terms))
    owner = owner[torch.randperm(len(owner))]
    e, v = (torch.randn(len(owner), size, dtype=torch.float64) for size in (out, width))
    dense = torch.stack([e[owner == i].T @ v[owner == i] for i in range(len(terms))])
    kernels = backends.load(backend.name, torch.device(backend.device))
    return Factors.gather(*backend.put((e, v, owner)), len(terms), kernels), backend.put(dense)


def test_products_on_each_back_end(backend, monkeypatch):
    monkeypatch.setattr(factors_module, "_BAND", 20)  # several bands, and several tiles
    monkeypatch.setattr(factors_module, "_TILE", 400)
    factors, dense = random_factors(backend, [3, 0, 30, 1, 12])
    change, alpha, basis = torch.randn_like(dense[0]), dense[:, 0, 0] + 1, dense[0, :, :2]
    some, flat = torch.tensor([4, 0, 0]), dense.flatten(1)
    got = {
        "projection": factors.project(basis),
        "dots": factors.dots(change),
        "sum": factors.combine(alpha),
        "norms": factors.norms(),
    }
    truth = {
        "projection": basis.T @ dense,
        "dots": flat @ change.flatten(),
        "sum": (alpha @ flat).view_as(change),
        "norms": flat.norm(dim=1),
    }
    for way in (Factors._gram_by_terms, Factors._gram_by_tiles):
        got[way] = torch.cat([way(factors, factors), way(factors.take(some), factors)])
        truth[way] = torch.cat([flat, flat[some]]) @ flat.T
    assert_exact(got, truth)


@pytest.mark.parametrize("rank", [None, 2])
@pytest.mark.parametrize("terms", [[3, 9, 1], [1, 1, 1]], ids=["many terms", "few"])
def test_a_metric_changes_coordinates_and_no_gap(backend, rank, terms):
    factors, dense = random_factors(backend, terms)
    metric = Metric.of(dense[0], rank, [factors])
    moved, alpha = metric.into(factors), torch.randn(3).to(dense)
    change = metric.change(moved, alpha)
    assert_exact({"dots": moved.dots(moved.combine(alpha))}, {"dots": factors.dots(change)})
    assert torch.linalg.matrix_rank(change) == (rank or min(7, sum(terms)))


@pytest.mark.filterwarnings("error")  # such as OSQP's about old names for its settings
@pytest.mark.parametrize("spread", [1, 1e5])
@pytest.mark.parametrize("for_osqp", [256, 0], ids=["osqp", "pivoting"])
def test_the_dual_on_a_working_set_solves_the_published_primal(spread, for_osqp, monkeypatch):
    """Rows of very different scale too. Scaling a row leaves its constraint the same."""
    monkeypatch.setattr(qp, "_ADDED", 8)
    monkeypatch.setattr(box, "_MOST_FOR_OSQP", for_osqp)
    factors, dense = random_factors(CPU, [2] * 60)
    shortfall = torch.cat([torch.rand(6) + 1, -torch.rand(54)]).double()
    cap = torch.tensor([25.0] * 6 + [1e9] * 54).double()
    tight = {"eps_abs": 1e-9, "eps_rel": 1e-9}
    truth = solve_primal(dense.flatten(1).numpy(), shortfall.numpy(), 6, **tight)
    scale = spread ** -torch.rand(60).double()
    factors = replace(factors, e=factors.e * scale.repeat_interleave(2)[:, None])
    found = qp.solve(factors, Metric(), shortfall * scale, cap / scale, 0 * cap, 1e-9)
    assert np.linalg.norm(found.change.flatten().numpy() - truth) < 1e-3 * np.linalg.norm(truth)
    assert 6 <= found.alpha.count_nonzero() < 30


@pytest.mark.parametrize("cap", [1, 1e3])
@pytest.mark.parametrize("ridge", [1e-6, -1e-6], ids=["singular", "indefinite"])
def test_the_interior_point_is_optimal_where_constraints_conflict(cap, ridge, monkeypatch):
    """There are three constraints for each unknown, so many multipliers end at their caps."""
    rows = torch.nn.functional.normalize(torch.randn(120, 40).double())
    p, q = rows @ rows.T + ridge * torch.eye(120), torch.randn(120).double() + 0.5
    upper = torch.full_like(q, cap)
    monkeypatch.setattr(box, "_MOST_FOR_OSQP", 0)
    x = box.by_interior_point(p, q, upper)
    if cap > 1:  # where pivoting gives up
        assert torch.equal(box.minimum(p, q, upper, 0 * q), x)
    gradient, at_cap = p @ x - q, x > cap * (1 - 1e-3)
    assert min(int(own.sum()) for own in (x == 0, at_cap, (x > 0) & ~at_cap)) > 5
    allowed = 1e-3 + 2e-5 * cap * (ridge < 0)  # which then gets a ridge of its own
    assert gradient[~at_cap].min() > -allowed
    assert gradient[x > 0].max() < allowed


def test_pivoting_agrees_with_osqp_at_both_bounds():
    rows = torch.nn.functional.normalize(torch.randn(60, 100).double())
    given = (
        rows @ rows.T,
        torch.randn(60).double(),
        torch.ones(60).double(),
        torch.rand(60).double(),
    )
    x = box.by_pivoting(*given)
    assert min(int((x == bound).sum()) for bound in (0, 1)) > 5
    assert (x - box.by_osqp(*given)).abs().max() < 1e-3


def test_one_qp_takes_on_only_so_many_constraints_and_the_next_goes_on(monkeypatch):
    factors, _ = random_factors(CPU, [2] * 60)
    given = factors, Metric(), torch.rand(60).double() + 1, torch.full((60,), 25.0).double()
    whole = qp.solve(*given, 0 * given[3], 1e-9).alpha
    monkeypatch.setattr(qp, "_ADDED", 4)
    monkeypatch.setattr(qp, "_MAX_GROWTH", 8)
    first = qp.solve(*given, 0 * given[3], 1e-9).alpha
    second = qp.solve(*given, first, 1e-9).alpha
    assert 8 <= first.count_nonzero() < 12 < second.count_nonzero() < whole.count_nonzero()
