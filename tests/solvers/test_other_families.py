"""Training the families that differ from BERT in their positions or their feed-forward part."""

import itertools

import pytest
import torch
from transformers.models.deberta.modeling_deberta import DebertaLayerNorm

import imkern
from imkern import IMConfig
from imkern.on_torch.kernels.torch.dropout import mask as dropout_mask
from imkern.on_transformers.patch import fuse_stock_layers
from imkern.runtime.blocks.block import ATTENTION_SITE, FEED_FORWARD_SITE, PROBABILITY_SITE
from imkern.runtime.contract import Dropout
from tests.judging import MODEL, SLOW, assert_as_accurate, assert_exact
from tests.support import (
    SERVED_FAMILIES,
    batch_of,
    clone,
    outputs_and_gradients,
    reference,
    tiny_model,
)

pytestmark = pytest.mark.filterwarnings("error:imkern cannot fuse")

V3 = {"share_att_key": True, "position_buckets": 4, "norm_rel_ebd": "layer_norm"}
CASES = {
    "mpnet": ("mpnet", {}),
    "deberta": ("deberta", {"max_relative_positions": 3}),
    "deberta-v3": ("deberta-v2", V3 | {"max_relative_positions": 6}),
    "deberta-v2": ("deberta-v2", {"pos_att_type": ["p2c"], "conv_kernel_size": 3}),
    "deberta, absolute": ("deberta-v2", {"relative_attention": False}),
    "nomic_bert": ("nomic_bert", {}),
    "gte": ("gte", {}),
    "jina, tanh": ("jina_embeddings_v3", {"hidden_act": "gelu_new"}),
    "albert": ("albert", {"layers": 3, "inner_group_num": 2}),
    "bert, relu": ("bert", {"hidden_act": "relu"}),
    "modernbert, silu": ("modernbert", {"hidden_activation": "silu"}),
}
UNLIKE_EACH_OTHER = ["mpnet", "deberta-v3", "nomic_bert"]
POLYAK = IMConfig(solver="polyak", steps=2, lr=0.1)


@pytest.fixture(autouse=True)
def _debertas_norm_keeps_fp64(monkeypatch):
    def forward(self, x):
        own = self.weight, self.bias, self.variance_epsilon
        return torch.nn.functional.layer_norm(x, x.shape[-1:], *own)

    monkeypatch.setattr(DebertaLayerNorm, "forward", forward)


def model_of(case, backend=None, **options):
    family, own = CASES[case]
    if family not in SERVED_FAMILIES:
        pytest.skip("this version of transformers lacks the family")
    if backend and backend.interpreted and case not in UNLIKE_EACH_OTHER and not SLOW:
        pytest.skip("the interpreter is slow: set IMKERN_SLOW=1")
    return tiny_model(family, **own | options).to(backend.device if backend else "cpu")


def as_one(results):
    """Some gradients, such as a key's bias's, are 0, and so have no relative error of their own."""
    biases = [results.pop(name).flatten() for name in [*results] if name.endswith("bias")]
    return results | {"biases": torch.cat(biases)} if biases else results


def connected(model, batch, config, backend, **options):
    model = imkern.apply(clone(model), config, backend.name, **options)
    return as_one(outputs_and_gradients(model, batch))


@pytest.mark.parametrize("case", CASES)
def test_a_fused_stock_model_has_transformers_gradients(backend, case):
    model, batch = model_of(case, backend), batch_of(11, 2)
    batch["attention_mask"][0, 3:5] = 0  # a hole, which distances count
    expected = as_one(outputs_and_gradients(clone(model), batch))
    with fuse_stock_layers(model, backend.name):
        assert "fused" in repr(model)
        assert_exact(as_one(outputs_and_gradients(model, batch)), expected)


@pytest.mark.parametrize(
    ("config", "recompute"),
    [
        (POLYAK, False),
        (IMConfig.equation9(steps=1), True),
        (IMConfig(steps=2, step_size=0.5), True),
    ],
    ids=["polyak", "gradient", "anderson"],
)
@pytest.mark.parametrize("case", [*UNLIKE_EACH_OTHER, "deberta"])
def test_connections(backend, case, config, recompute):
    if backend.name != "cpu" and (case, config) != ("deberta-v3", POLYAK) and not SLOW:
        pytest.skip("the schedules are those of every back end: set IMKERN_SLOW=1")
    model, batch = model_of(case, backend, layers=1), batch_of(5, 3)
    got = connected(model, batch, config, backend, recompute=recompute)
    assert_exact(got, as_one(reference(model, batch, config)))


@pytest.mark.parametrize("case", [*UNLIKE_EACH_OTHER, "jina, tanh"])
def test_the_unrolled_loop_is_served_frozen(backend, case):
    if backend.name != "cpu" and case != "deberta-v3" and not SLOW:
        pytest.skip("the other plans have no other kernels: set IMKERN_SLOW=1")
    model, batch = model_of(case, backend, dtype=torch.float32, layers=1), batch_of(19, 9)
    batch, config = backend.put(batch), IMConfig(solver="polyak", steps=1, lr=0.1)
    fast = imkern.optimize(imkern.apply(clone(model), config), frozen=True, backend=backend.name)
    assert "attention_vjp" in str(fast.engine.plan)
    got = fast(**batch)[0][batch["attention_mask"].bool()]
    eager, truth = (reference(one, batch, config) for one in (model, clone(model, torch.float64)))
    assert_as_accurate({"h": got}, {"h": eager["output"]}, {"h": truth["output"]}, MODEL)


@pytest.mark.parametrize("case", UNLIKE_EACH_OTHER)
def test_autocast_is_as_accurate_as_eager(case):
    model = model_of(case, dtype=torch.float32, layers=1, hidden=64, inner=128)
    batch = batch_of(70, 9)
    truth = as_one(outputs_and_gradients(clone(model, torch.float64), batch))
    with torch.autocast("cpu", torch.bfloat16):
        eager = as_one(outputs_and_gradients(clone(model), batch))
        got = as_one(outputs_and_gradients(imkern.fuse(model), batch))
    assert_as_accurate(got, eager, truth, MODEL)


@pytest.mark.parametrize(
    ("case", "sites"),
    [
        ("mpnet", [ATTENTION_SITE, FEED_FORWARD_SITE]),
        ("deberta-v3", [ATTENTION_SITE, FEED_FORWARD_SITE]),
        ("albert", [ATTENTION_SITE]),
        ("gte", [ATTENTION_SITE, PROBABILITY_SITE + 2, FEED_FORWARD_SITE]),  # after both heads'
    ],
)
def test_dropout_is_transformers_given_the_same_masks(case, sites, monkeypatch):
    lengths, p, seed = (9, 3), 0.25, torch.tensor([12345])
    model, batch = model_of(case, dropout=p).train(), batch_of(*lengths)
    model.set_attn_implementation("eager")
    model.embeddings.eval()
    rows = torch.tensor([0, lengths[0]])[:, None] + torch.arange(max(lengths))
    order = itertools.cycle([PROBABILITY_SITE, *sites])

    def dropout(x, p, training, inplace=False):
        if not training:
            return x
        if x.dim() == 2:  # DeBERTa's positions, all of which this batch reaches
            return x * dropout_mask(Dropout(p, seed, 9), torch.arange(len(x)), x.shape[1], x.dtype)
        where, head = (rows[:, None], torch.arange(2)[:, None]) if x.dim() == 4 else (rows, 0)
        return x * dropout_mask(Dropout(p, seed, next(order)), where, x.shape[-1], x.dtype, head)

    monkeypatch.setattr(torch.nn.functional, "dropout", dropout)
    monkeypatch.setattr(torch.nn.functional, "softmax", lambda x, dim, **_: x.softmax(dim))
    monkeypatch.setattr(torch, "randint", lambda *_, device: seed)
    expected = as_one(outputs_and_gradients(clone(model), batch))
    assert_exact(as_one(outputs_and_gradients(imkern.fuse(model), batch)), expected)


@pytest.mark.parametrize("reentrant", [True, False])
def test_deberta_under_gradient_checkpointing(reentrant):
    model, batch = model_of("deberta-v3", layers=1 if reentrant else 2).train(), batch_of(4, 2)
    expected = as_one(outputs_and_gradients(clone(model), batch))
    imkern.fuse(model).gradient_checkpointing_enable({"use_reentrant": reentrant})
    assert_exact(as_one(outputs_and_gradients(model, batch)), expected)


@pytest.mark.parametrize("case", ["mpnet", "deberta-v3"])
def test_an_exported_program_has_the_tables(case):
    model, batch = imkern.apply(model_of(case, layers=1), POLYAK), batch_of(9, 3)
    program = torch.export.export(model, (), batch)
    assert "imkern.layer" in program.graph_module.code
    other = batch_of(4, 9)
    assert_exact({"h": program.module()(**other)[0]}, {"h": model(**other)[0]})


@pytest.mark.parametrize("case", ["mpnet", "deberta-v3"])
def test_positions_of_the_callers_own_take_effect(case):
    model, x = model_of(case), torch.randn(2, 5, 24, dtype=torch.float64)
    if case == "mpnet":
        given = {"position_bias": torch.randn(2, 2, 5, 5, dtype=torch.float64)}
    else:
        given = {
            "attention_mask": torch.ones(2, 1, 5, 5),
            "relative_pos": torch.randint(3, (1, 5, 5)),
        }
        given["rel_embeddings"] = model.encoder.get_rel_embedding()
    expected = model.encoder.layer[0](x, **given)[0]
    with pytest.warns(RuntimeWarning, match="position_bias|relative_pos"):
        assert torch.equal(imkern.fuse(model).encoder.layer[0](x, **given)[0], expected)


def test_a_mask_that_changes_in_place_is_read_again():
    model, batch = model_of("deberta-v3"), batch_of(5, 5)
    x, mask = model.embeddings(batch["input_ids"]), torch.ones(2, 1, 5, 5)
    fused = imkern.fuse(clone(model)).encoder
    fused(x, mask)
    mask[1, :, :, 3:] = 0
    assert_exact({"h": fused(x, mask)[0][:, :3]}, {"h": model.encoder(x, mask)[0][:, :3]})


def test_an_edit_of_a_mask_that_torch_does_not_record_takes_effect():
    model, ids = model_of("mpnet"), batch_of(5, 5)["input_ids"]
    fused, mask = imkern.fuse(clone(model)), torch.zeros(2, 1, 5, 5, dtype=torch.float64)
    fused(ids, mask)
    mask.data[1, :, :, 3:] = -torch.inf
    assert_exact({"h": fused(ids, mask)[0][:, :3]}, {"h": model(ids, mask)[0][:, :3]})
