"""Every family that the engine serves gives transformers' answers, live and from its files."""

import warnings

import pytest
import torch
from torch import nn

import imkern
from imkern import IMConfig
from imkern.on_torch.reference import eager_connections
from imkern.on_transformers.calls import read_batch
from imkern.runtime.certificates.fingerprint import fingerprints
from imkern.runtime.engine.frozen import Engine
from imkern.runtime.folders.checkpoint import read_checkpoint
from imkern.runtime.folders.families import encoder_layers
from tests.judging import MODEL, SLOW, assert_as_accurate, error
from tests.portable import plain_products
from tests.support import SERVED_FAMILIES, batch_of, clone, tiny_model

pytestmark = pytest.mark.filterwarnings("ignore:imkern has no .* instructions", "error:optimize")
CLASSIFIER, TAGGER = "AutoModelForSequenceClassification", "AutoModelForTokenClassification"
EVERY = SLOW or torch.cuda.is_available()
UNLIKE_BERT = ["deberta-v2", "mpnet", "nomic_bert", "albert", "modernbert"]
V3 = {
    **{"position_buckets": 8, "max_relative_positions": 20, "norm_rel_ebd": "layer_norm"},
    **{"share_att_key": True, "position_biased_input": False},
}
YARN = {
    "rope_type": "yarn",
    "factor": 2.0,
    "rope_theta": 1e3,
    "original_max_position_embeddings": 80,
}
OPTIONS = [
    ("deberta-v2", V3),
    ("deberta-v2", V3 | {"conv_kernel_size": 3, "conv_act": "gelu", "type_vocab_size": 2}),
    ("deberta-v2", {"conv_kernel_size": 5, "conv_groups": 2, "num_hidden_layers": 1}),
    ("deberta-v2", {"pos_att_type": ["p2c"], "embedding_size": 8}),
    ("deberta-v2", {"relative_attention": False}),
    ("deberta", {"max_relative_positions": 6, "position_biased_input": False}),
    ("deberta", {"pos_att_type": ["c2p"], "pooler_hidden_act": "tanh"}),
    ("albert", {"num_hidden_layers": 4, "num_hidden_groups": 2, "inner_group_num": 2}),
    ("electra", {"embedding_size": 24}),
    ("bert", {"hidden_act": "relu", "layer_norm_eps": 0.1}),
    ("distilbert", {"activation": "gelu_new", "sinusoidal_pos_embds": True}),
    ("modernbert", {"hidden_activation": "silu", "classifier_pooling": "mean", "norm_bias": True}),
    ("nomic_bert", {"rope_parameters": YARN}),
    ("nomic_bert", {"rope_parameters": {"rope_type": "dynamic", "factor": 2.0, "rope_theta": 1e3}}),
]


def ragged(model):
    """One text is longer than a block of queries, and than MPNet's farthest bucket."""
    batch = batch_of(140, 9, 1, 6)
    batch["attention_mask"][1, 2:5] = 0
    batch["input_ids"][3, 2] = 1  # RoBERTa's padding, within a text
    if getattr(model.config, "type_vocab_size", 0) > 1:
        batch["token_type_ids"] = batch["input_ids"] % 2
    return batch


def of_real_tokens(output, batch):
    real = batch["attention_mask"].bool()
    return {k: y[real] if y.shape[:2] == real.shape else y for k, y in output.items()}


def assert_gives_transformers_answers(fast, model, batch):
    with plain_products(model):
        eager = model(**batch)
    outputs = fast(**batch), eager, clone(model, torch.float64)(**batch)
    assert_as_accurate(*(of_real_tokens(one, batch) for one in outputs), MODEL)


@pytest.mark.parametrize("head", ["", "SequenceClassification", "TokenClassification", "MaskedLM"])
@pytest.mark.parametrize("family", SERVED_FAMILIES)
def test_each_family_under_each_head(family, head):
    model = tiny_model(family, f"AutoModel{head and 'For'}{head}", torch.float32, num_labels=60)
    fast = imkern.optimize(model, frozen=True)
    assert fast.whole == (head != "MaskedLM")
    assert_gives_transformers_answers(fast, model, ragged(model))


@pytest.mark.parametrize("family", SERVED_FAMILIES)
def test_each_family_in_fewer_bits_and_on_live_weights(family):
    model = tiny_model(family, TAGGER, torch.float32, num_labels=9)
    batch = ragged(model)
    assert_gives_transformers_answers(imkern.optimize(model), model, batch)
    truth = of_real_tokens(model(**batch), batch)["logits"]
    for precision, least, most in ("bf16", 5e-4, 0.02), ("int8", 1e-3, 0.05):
        got = of_real_tokens(imkern.optimize(model, precision=precision)(**batch), batch)
        assert least < error(got["logits"], truth) < most


@pytest.mark.parametrize(("family", "options"), [*((one, {}) for one in SERVED_FAMILIES), *OPTIONS])
def test_each_option_live_and_from_the_files(family, options, tmp_path):
    model = tiny_model(family, CLASSIFIER, torch.float32, num_labels=60, **options)
    fast, batch = imkern.optimize(model, frozen=True), ragged(model)
    assert_gives_transformers_answers(fast, model, batch)
    assert_gives_transformers_answers(imkern.optimize(model, backend="torch"), model, batch)
    model.save_pretrained(tmp_path, max_shard_size="20KB")
    saved = read_checkpoint(str(tmp_path), "ForSequenceClassification", model.device)
    request = read_batch(model.base_model, saved.spec, batch).request
    logits = torch.as_tensor(Engine(saved.spec, model.device)(request)[0])
    assert torch.equal(logits, fast(**batch).logits)
    assert fingerprints(saved) == fingerprints(model)


@pytest.mark.parametrize("head", ["QuestionAnswering", "MultipleChoice", "SequenceClassification"])
@pytest.mark.parametrize("options", [{}, {"frozen": True}], ids=["live", "frozen"])
@pytest.mark.parametrize("family", ["deberta-v2", "albert"])
def test_a_head_that_runs_on_top_and_a_loss(family, head, options):
    model, batch = tiny_model(family, f"AutoModelFor{head}", torch.float32), batch_of(6, 6, 6, 6)
    if head == "MultipleChoice":
        batch = {name: value.view(2, 2, 6) for name, value in batch.items()}
    if head == "SequenceClassification":
        batch["labels"] = torch.tensor([0, 1, 1, 0])
    torch.testing.assert_close(imkern.optimize(model, **options)(**batch), model(**batch))


@pytest.mark.parametrize("family", ["mpnet", "deberta", "deberta-v2", "nomic_bert"])
@pytest.mark.parametrize("config", [IMConfig.recipe(), IMConfig(steps=30, tol=1e-2, step_size=0.3)])
def test_anderson_connections_are_served_fused_and_agree_with_the_reference(family, config):
    stock, batch = tiny_model(family, dtype=torch.float32), batch_of(9, 4, 6)
    model = imkern.apply(clone(stock), config)
    fast, outputs = imkern.optimize(model, frozen=True), []
    assert "anderson_step" in str(fast.engine.plan)
    for one in stock, clone(stock, torch.float64):
        mask = batch["attention_mask"]
        with eager_connections(encoder_layers(one), mask, config), plain_products(one):
            outputs.append(one(**batch))
    results = [of_real_tokens(one, batch) for one in (fast(**batch), *outputs)]
    assert_as_accurate(*({"h": one["last_hidden_state"]} for one in results), MODEL)


@pytest.mark.parametrize("family", ["bert", "roberta", "modernbert", "albert"])
def test_vectors_and_positions_of_the_callers(family):
    model, batch = tiny_model(family, dtype=torch.float32), batch_of(6, 3)
    fast = imkern.optimize(model, frozen=True)
    assert_gives_transformers_answers(
        fast, model, batch | {"position_ids": torch.arange(9, 15)[None]}
    )
    vectors = model.get_input_embeddings()(batch.pop("input_ids")).detach()
    got, expected = (
        of_real_tokens(one(inputs_embeds=vectors, **batch), batch) for one in (fast, model)
    )
    torch.testing.assert_close(got, expected)


def swap(path, module):
    return lambda model: model.set_submodule(path, module)


@pytest.mark.parametrize(
    ("change", "fused"),
    [
        (swap("bert.encoder.layer.0.intermediate.intermediate_act_fn", nn.ReLU()), True),
        (swap("bert.embeddings.word_embeddings", nn.Embedding(50, 24, max_norm=1.0)), True),
        (swap("bert.pooler.activation", nn.Sigmoid()), True),
        (swap("dropout", nn.Softplus()), True),
        (swap("classifier", nn.Sequential(nn.Linear(24, 2), nn.Tanh())), True),
        (lambda model: model.register_forward_hook(lambda *given: (2 * given[2][0],)), True),
        (lambda model: setattr(model.bert.embeddings.LayerNorm, "eps", 0.5), True),
        (swap("bert.embeddings.dropout", nn.Tanh()), False),
        (swap("bert.encoder.layer.1.output.dropout", nn.Linear(24, 24)), False),
        (lambda model: model.bert.embeddings.register_forward_hook(lambda *x: 2 * x[2]), False),
    ],
)
def test_a_changed_module_is_followed_or_named(change, fused):
    model, batch = tiny_model("bert", CLASSIFIER, torch.float32), batch_of(5, 2)
    change(model)
    with warnings.catch_warnings(record=True) as caught:
        warnings.simplefilter("always")
        fast = imkern.optimize(model.eval())
    assert fused == (not [one for one in caught if "cannot fuse" in str(one.message)])
    torch.testing.assert_close(fast(**batch)[0], model(**batch)[0])


@pytest.mark.parametrize(
    ("family", "options", "reason"),
    [
        ("deberta", {"talking_head": True}, "talking_head"),
        ("bert", {"is_causal": True}, "is a decoder"),
        ("bert", {"position_embedding_type": "relative_key"}, "position_embedding_type"),
        ("albert", {"hidden_act": "mish"}, "activation"),
        ("nomic_bert", {"head_dim": 6}, "head_dim"),
    ],
)
def test_an_option_that_the_kernels_lack_is_never_ignored(family, options, reason):
    with pytest.raises(imkern.ImkernError, match=reason):
        imkern.optimize(tiny_model(family, dtype=torch.float32, **options), precision="fp32")


def test_shared_layers_take_no_connections():
    with pytest.raises(imkern.ImkernError, match="'albert'"):
        imkern.apply(tiny_model("albert"))


@pytest.mark.parametrize("name", ["input_ids", "token_type_ids", "position_ids"])
@pytest.mark.parametrize("value", [-1, 160])
def test_an_index_outside_its_table_is_refused(name, value):
    fast, batch = imkern.optimize(tiny_model(dtype=torch.float32), frozen=True), batch_of(3)
    with pytest.raises(imkern.ImkernError, match="range from"):
        fast(**batch | {name: torch.tensor([[0, value, 1]])})


@pytest.mark.parametrize("family", SERVED_FAMILIES if EVERY else UNLIKE_BERT)
def test_a_whole_plan_on_each_back_end(backend, family):
    options = V3 if family == "deberta-v2" else {}
    dtype = torch.float32 if family == "deberta" else torch.float64  # its norms are always fp32
    model = tiny_model(family, CLASSIFIER, dtype, layers=1, heads=2, **options).to(backend.device)
    batch = backend.put(batch_of(20, 3))
    batch["attention_mask"][0, 2:5] = 0
    fast = imkern.optimize(model, frozen=True, backend=backend.name, max_batch=2, max_length=20)
    assert_gives_transformers_answers(fast, model, batch)
