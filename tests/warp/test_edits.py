"""Where the two kinds of edit get what lies below them."""

import pytest
import torch
import transformers

import imkern
from imkern.on_transformers.live import LiveClassifier, ModuleRunner
from imkern.runtime.engine import PRECISIONS
from imkern.runtime.predict.decisions import Decision
from imkern.tools.warp.problem import edit_of
from imkern.tools.warp.structure import trace
from tests.judging import error
from tests.support import sentences, tiny_classifier, tiny_model
from tests.warp.cases import INNER, TOKENIZER, decoder, problem

TEXTS = [(text,) for text in sentences(6)]


def read(model, layer=None, served=()):
    """Returns an edit with no rows, some decisions, and their logits in each view."""
    classifier = LiveClassifier(model, TOKENIZER)
    tokens = classifier.encoder.tokens(TEXTS)
    decisions = [Decision((window,), 2 * classifier.head.per_token) for window in tokens]
    forms = classifier, *map(classifier.frozen, served)
    truth = [torch.from_numpy(form.decide(decisions)) for form in forms]
    structure = trace(classifier, tokens[0])
    edit = edit_of(classifier, structure, structure.choose(model, layer), "auto", served)
    return edit, decisions, torch.stack(truth, 1)


@pytest.mark.parametrize(
    ("family", "kind", "layer"),
    [
        ("bert", "Sequence", None),
        ("bert", "Sequence", "classifier"),
        ("roberta", "Sequence", None),
        ("deberta-v2", "Sequence", None),
        ("bert", "Token", None),
        ("modernbert", "Token", None),
    ],
)
def test_a_known_heads_input_comes_from_a_plan_in_every_precision(family, kind, layer, monkeypatch):
    model = tiny_model(family, f"AutoModelFor{kind}Classification", torch.float32, num_labels=3)
    edit, decisions, truth = read(model, layer, PRECISIONS)
    monkeypatch.setattr(ModuleRunner, "forward", lambda *_: pytest.fail("the modules ran"))
    assert error(edit.views(edit.add(decisions)[0]), truth) < 1e-5


class OwnForSequenceClassification(transformers.BertForSequenceClassification):
    """No plan has the head of a class that is not transformers' own."""


def test_a_head_that_no_plan_has_runs_on_the_frozen_encoder():
    model = tiny_classifier()
    model.__class__ = OwnForSequenceClassification
    edit, decisions, truth = read(model, served=["int8"])
    assert error(edit.views(edit.add(decisions)[0]), truth) < 1e-5


def test_an_unknown_family_has_no_served_precision():
    model = tiny_model("mobilebert", "AutoModelForSequenceClassification", torch.float32)
    with pytest.raises(ValueError, match="Leave out --precision"):
        imkern.repair(model, TOKENIZER, *problem(model), precision="int8")


@pytest.mark.parametrize("family", ["bert", "mpnet", "deberta", "modernbert", "gpt2"])
def test_the_blocks_below_an_inner_edit_run_once(family):
    model = decoder(family) if family == "gpt2" else tiny_classifier(family)
    classifier = LiveClassifier(model, TOKENIZER)
    structure = trace(classifier, classifier.encoder.tokens(TEXTS)[0])
    layer = [name for name in structure.linears if name.startswith(structure.blocks[1])][-1]
    edit, decisions, truth = read(model, layer)
    (first, early), (second, late) = edit.add(decisions[:4]), edit.add(decisions[2:])
    assert error(torch.cat([early[:2], late]), truth[:, 0]) < 1e-5
    for weight in model.get_submodule(structure.blocks[0]).parameters():
        weight.data.fill_(torch.nan)  # the edit shares it
    assert error(edit.views(torch.cat([first[:2], second])), truth) < 1e-5


@pytest.mark.parametrize("layer", [None, INNER])
def test_weights_that_lie_unaligned_in_a_mapped_file(layer):
    """A safetensors file's header may have any length."""
    table = (model := tiny_classifier()).bert.embeddings.word_embeddings.weight
    room = torch.frombuffer(bytearray(table.nbytes + 1), dtype=table.dtype, offset=1)
    table.data = room.view_as(table).copy_(table.data)
    edit, decisions, truth = read(model, layer)
    assert error(edit.add(decisions)[1], truth[:, 0]) < 1e-5
