"""`apply` and `remove`."""

import copy
import pickle

import pytest
import torch
import transformers

import imkern
from imkern import IMConfig
from imkern.on_torch.reference import eager_connections
from imkern.on_transformers.sync import running_settings
from imkern.runtime.folders.families import encoder_layers
from tests.judging import assert_exact
from tests.support import (
    FUSED_FAMILIES,
    batch_of,
    clone,
    outputs_and_gradients,
    reference,
    tiny_model,
)

CONFIG = IMConfig(solver="polyak", steps=2, lr=0.1)
HEADS = ["", "ForSequenceClassification", "ForTokenClassification", "ForMaskedLM"]


def snapshot(model):
    """Everything that `apply` could change, but the weights."""
    modules = [(type(m), sorted(vars(m)), len(m._forward_pre_hooks)) for m in model.modules()]
    return modules, type(model.config), model.config.to_dict()


@pytest.mark.parametrize("head", [*HEADS, "ForQuestionAnswering"])
@pytest.mark.parametrize("family", FUSED_FAMILIES)
def test_every_family_under_every_head(family, head):
    model, batch = tiny_model(family, f"AutoModel{head}"), batch_of(4, 4)
    got = outputs_and_gradients(imkern.apply(clone(model), CONFIG), batch)
    assert_exact(got, reference(model, batch, CONFIG))


def test_multiple_choice():
    model = tiny_model(head="AutoModelForMultipleChoice")
    flat = batch_of(4, 2, 3, 4)
    batch = {name: value.view(2, 2, 4) for name, value in flat.items()}
    with eager_connections(encoder_layers(model), flat["attention_mask"], CONFIG):
        expected = model(**batch).logits
    assert_exact({"logits": imkern.apply(model, CONFIG)(**batch).logits}, {"logits": expected})


@pytest.mark.parametrize("family", FUSED_FAMILIES)
def test_some_layers_and_their_hidden_states(family):
    model, batch = tiny_model(family, layers=4), batch_of(5, 2)
    config, real = (
        IMConfig(solver="polyak", layers=[1, 3], steps=2, lr=0.1),
        batch["attention_mask"].bool(),
    )

    def states():
        hidden = model(**batch, output_hidden_states=True).hidden_states
        return {number: state[real] for number, state in enumerate(hidden)}

    with eager_connections(encoder_layers(model), real, config):
        expected = states()
    imkern.apply(model, config)
    assert len(expected) == 5
    assert_exact(states(), expected)


@pytest.mark.parametrize("family", FUSED_FAMILIES)
def test_the_parameters_stay_and_remove_undoes_everything(family):
    model, batch = tiny_model(family, "AutoModelForSequenceClassification"), batch_of(4, 2)
    stock, before, weights = model(**batch).logits, snapshot(model), dict(model.named_parameters())
    keys = list(model.state_dict())
    assert imkern.apply(model) is model
    assert list(model.state_dict()) == keys
    assert all(weight is weights[name] for name, weight in model.named_parameters())
    assert not torch.allclose(model(**batch).logits, stock)
    assert imkern.remove(model) is model
    assert snapshot(model) == before
    assert torch.equal(model(**batch).logits, stock)
    assert snapshot(imkern.remove(model)) == before


def test_a_second_apply_replaces_the_first():
    once, batch, config = (
        tiny_model(),
        batch_of(4),
        IMConfig(solver="polyak", layers=[1], steps=1, lr=0.1),
    )
    twice = imkern.apply(imkern.apply(clone(once), IMConfig.paper()), config)
    imkern.apply(once, config)
    assert snapshot(twice) == snapshot(once)
    assert torch.equal(twice(**batch)[0], once(**batch)[0])


def test_a_model_built_from_the_same_config_is_left_alone():
    model = tiny_model()
    sibling = type(model)(model.config)
    before = snapshot(sibling)
    imkern.apply(model)
    assert snapshot(sibling) == before


@pytest.mark.parametrize("duplicate", [copy.deepcopy, lambda m: pickle.loads(pickle.dumps(m))])
def test_a_copy_stands_on_its_own(duplicate):
    model, batch = tiny_model(), batch_of(4, 2)
    stock = snapshot(model)
    expected = imkern.apply(model, CONFIG)(**batch)[0]
    twin = duplicate(model)
    assert torch.equal(twin(**batch)[0], expected)
    twin.encoder.layer[0].output.dense.weight.data.mul_(2)
    assert not torch.allclose(twin(**batch)[0], expected)
    assert snapshot(imkern.remove(twin)) == stock
    assert torch.equal(model(**batch)[0], expected)


def test_weights_changed_behind_autograds_back_take_effect():
    model, batch = imkern.apply(tiny_model(), CONFIG), batch_of(4, 2)
    outputs_and_gradients(model, batch)
    for weight in model.parameters():
        weight.data.mul_(1.1)
    expected = reference(imkern.remove(clone(model)), batch, CONFIG)
    assert_exact(outputs_and_gradients(model, batch), expected)


def gpt2():
    return transformers.GPT2Model(transformers.GPT2Config(n_layer=1, n_embd=8, n_head=1))


@pytest.mark.parametrize(
    ("make", "arguments", "message"),
    [
        (
            tiny_model,
            [IMConfig(solver="polyak", layers=[0, 2])],
            r"layers \[2\] are out of range.*0 to 1",
        ),
        (
            lambda: imkern.apply(tiny_model()),
            [IMConfig(solver="polyak", layers=[5])],
            "out of range",
        ),
        (tiny_model, [CONFIG, "fast"], "backend='fast' is unknown"),
        (tiny_model, [{"steps": 3}], "must be an imkern.IMConfig"),
        (lambda: tiny_model(is_decoder=True), [], "is a decoder"),
        (lambda: tiny_model(hidden_act="mish"), [CONFIG, "cpu"], "MishActivation"),
        (lambda: tiny_model("albert"), [], "model type 'albert'"),
        (lambda: tiny_model(position_embedding_type="relative_key"), [], "relative_key"),
        (gpt2, [], "model type 'gpt2'"),
    ],
)
def test_a_refusal_names_its_cause_and_changes_nothing(make, arguments, message):
    model = make()
    before = snapshot(model)
    with pytest.raises((ValueError, TypeError), match=message):
        imkern.apply(model, *arguments)
    assert snapshot(model) == before


def test_a_plain_module_is_refused():
    with pytest.raises(TypeError, match="not a Linear"):
        imkern.apply(torch.nn.Linear(2, 2))


def test_output_attentions_is_refused():
    with pytest.raises(ValueError, match="output_attentions"):
        imkern.apply(tiny_model())(**batch_of(3), output_attentions=True)


@pytest.mark.parametrize(("depth", "lower"), [(1, 1), (6, 2), (12, 4), (22, 8)])
def test_the_recipe_fits_any_depth(depth, lower):
    model = imkern.apply(tiny_model(layers=depth), IMConfig.recipe(steps=3))
    assert (model.config.imkern["layers"], model.config.imkern["steps"]) == ([*range(lower)], 3)
    assert ["anderson" in repr(one) for one in model.encoder.layer] == [
        i < lower for i in range(depth)
    ]


@pytest.mark.parametrize(
    ("family", "depth", "layers"),
    [("bert", 6, (0, 1)), ("modernbert", 9, (1, 2)), ("modernbert", 2, (1,))],
)
def test_apply_takes_the_recipe_which_spares_modernberts_first_layer(family, depth, layers):
    model = imkern.apply(tiny_model(family, layers=depth))
    assert running_settings(model) == IMConfig(layers=layers)
    imkern.apply(model, IMConfig.recipe(solver="polyak"))
    assert running_settings(model).layers[0] == 0
