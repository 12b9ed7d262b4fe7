"""`fuse`: the stock model's answers and checkpoints, on the kernels."""

import json

import peft
import pytest
import torch
import transformers

import imkern
from imkern import IMConfig
from imkern.on_transformers.layer import FusedLayer, solver_of
from tests.hf.test_patch import gpt2, snapshot
from tests.judging import assert_exact
from tests.support import (
    FUSED_FAMILIES,
    batch_of,
    clone,
    outputs_and_gradients,
    save,
    tiny_classifier,
    tiny_model,
    tiny_tokenizer,
)

pytestmark = pytest.mark.filterwarnings("error:imkern cannot fuse")


def fused_layers(model):
    return [module for module in model.modules() if isinstance(module, FusedLayer)]


def classifier(family="bert", **options):
    return tiny_classifier(family, dtype=torch.float64, **options)


@pytest.mark.parametrize("family", FUSED_FAMILIES)
def test_the_answers_stay_and_remove_undoes_it(family):
    model, batch = classifier(family), batch_of(5, 2, 3)
    expected, config = outputs_and_gradients(clone(model), batch), model.config.to_dict()
    before, weights = snapshot(model), model.state_dict(keep_vars=True)
    assert imkern.fuse(imkern.fuse(model), "cpu") is model
    assert fused_layers(model)
    assert model.config.to_dict() == config
    assert all(own is weights[name] for name, own in model.state_dict(keep_vars=True).items())
    assert_exact(outputs_and_gradients(model, batch), expected)
    assert snapshot(imkern.remove(model)) == before


@pytest.mark.parametrize("fuse_first", [True, False])
def test_connections_and_fused_layers_go_together(fuse_first):
    model, batch, config = classifier(), batch_of(5, 2), IMConfig(layers=[1], steps=2)
    before, connected = snapshot(model), imkern.apply(clone(model), config)
    if fuse_first:
        imkern.apply(imkern.apply(imkern.fuse(model), IMConfig()), config)
    else:
        imkern.fuse(imkern.apply(model, config))
    assert [solver_of(layer).config for layer in fused_layers(model)] == [None, config]
    assert_exact(outputs_and_gradients(model, batch), outputs_and_gradients(connected, batch))
    assert snapshot(imkern.remove(model)) == before


@pytest.mark.parametrize(
    ("make", "reason"),
    [(gpt2, "family 'gpt2'"), (lambda: tiny_model(is_decoder=True), "is a decoder")],
)
def test_a_model_that_the_kernels_do_not_cover_stays_as_it_is(make, reason):
    before = snapshot(model := make())
    with pytest.raises(ValueError, match=reason):
        imkern.fuse(model, "cpu")
    with pytest.warns(RuntimeWarning, match=reason):
        imkern.fuse(model)
    assert snapshot(model) == before == snapshot(imkern.remove(model))


def files(folder, *names):
    return [(folder / name).read_bytes() for name in names]


def test_it_saves_the_stock_models_files(tmp_path):
    (model := classifier()).save_pretrained(tmp_path / "stock")
    imkern.fuse(model).save_pretrained(tmp_path / "fused")
    names = "config.json", "model.safetensors"
    assert files(tmp_path / "fused", *names) == files(tmp_path / "stock", *names)


@pytest.mark.parametrize("with_lora", [False, True])
def test_trainer_takes_the_same_steps_and_writes_a_stock_checkpoint(with_lora, tmp_path):
    folder, tokenizer = save(classifier(), tmp_path / "base"), tiny_tokenizer()
    rows = [{**tokenizer(text), "label": n} for n, text in enumerate(["the film .", "a"])]
    weights = {}
    for name, change in {"stock": lambda model: model, "fused": imkern.fuse}.items():
        model = transformers.AutoModelForSequenceClassification.from_pretrained(folder)
        if with_lora:
            torch.manual_seed(0)
            lora = peft.LoraConfig(task_type="SEQ_CLS", target_modules=["query"])
            model = peft.get_peft_model(model, lora).double()
        options = {"optim": "sgd", "learning_rate": 0.1, "use_cpu": True, "report_to": "none"}
        arguments = transformers.TrainingArguments(tmp_path / name, max_steps=3, **options)
        transformers.Trainer(
            change(model), arguments, train_dataset=rows, processing_class=tokenizer
        ).train()
        weights[name] = model.state_dict()
    assert_exact(weights["fused"], weights["stock"])
    name = f"checkpoint-3/{'adapter_' * with_lora}config.json"
    fused, stock = (json.loads((tmp_path / run / name).read_text()) for run in ("fused", "stock"))
    assert fused == stock
