"""`fuse`: the stock model's answers and checkpoints, on the kernels."""

import json

import peft
import pytest
import torch
import transformers
from torch.nn.functional import pad
from transformers.integrations.neftune import activate_neftune

import imkern
from imkern import IMConfig
from imkern.on_torch.autograd import ops, zeros
from imkern.on_torch.autograd.read_rows import read_rows
from imkern.on_transformers.layer import FusedLayer, solver_of
from tests.hf.test_patch import gpt2, snapshot
from tests.judging import SLOW, assert_exact, error
from tests.solvers.test_other_families import _debertas_norm_keeps_fp64, as_one  # noqa: F401
from tests.support import (
    SERVED_FAMILIES,
    batch_of,
    clone,
    outputs_and_gradients,
    save,
    tiny_classifier,
    tiny_model,
    tiny_tokenizer,
)

pytestmark = pytest.mark.filterwarnings("error:imkern cannot fuse", "error:The loss reads")


def fused_layers(model):
    return [module for module in model.modules() if isinstance(module, FusedLayer)]


def classifier(family="bert", **options):
    return tiny_classifier(family, dtype=torch.float64, **options)


def results(model, batch):
    return as_one(outputs_and_gradients(model, batch))


def padded_to(length, batch):
    return {name: pad(value, (0, length - value.shape[1])) for name, value in batch.items()}


@pytest.mark.parametrize("family", SERVED_FAMILIES)
def test_the_answers_stay_and_remove_undoes_it(family):
    model, batch = classifier(family), batch_of(5, 2, 3)
    expected, config = results(clone(model), batch), model.config.to_dict()
    before, weights = snapshot(model), model.state_dict(keep_vars=True)
    assert imkern.fuse(imkern.fuse(model), "cpu") is model
    assert fused_layers(model)
    assert model.config.to_dict() == config
    assert all(own is weights[name] for name, own in model.state_dict(keep_vars=True).items())
    twin = clone(model)
    assert_exact(results(model, batch), expected)
    assert snapshot(imkern.remove(model)) == before
    assert_exact(results(twin, padded_to(9, batch)), expected)
    assert snapshot(imkern.remove(twin)) == before


@pytest.mark.parametrize("family", SERVED_FAMILIES)
def test_masks_and_hidden_states(family):
    """The second text has a hole, the third is padded on the left, and the fourth is empty."""
    model, batch = tiny_model(family), padded_to(10, batch_of(7, 6, 5, 0))
    batch["attention_mask"][1, 2:4] = batch["attention_mask"][2, :2] = 0
    real, fused = batch["attention_mask"].bool(), imkern.fuse(clone(model), "cpu")

    def states(model, **options):
        output = model(**batch, **options)
        return dict(enumerate(own[real] for own in (output[0], *(output.hidden_states or ()))))

    for options in {}, {"output_hidden_states": True}:
        assert_exact(states(fused, **options), states(model, **options))
    ids = batch["input_ids"][:1, :7]
    assert_exact({"h": fused(ids)[0]}, {"h": model(ids)[0]})


@pytest.mark.parametrize("family", ["bert", "albert"])
def test_the_pooler_reads_each_texts_first_token(family):
    """A GPU and a compiled model pool in this way for every batch, however it is padded."""
    model, batch = tiny_model(family), batch_of(5, 5)
    batch["attention_mask"][1, :2] = 0
    alone = model(batch["input_ids"][1:, 2:], position_ids=torch.tensor([[2, 3, 4]]))
    expected = torch.cat([model(**batch).pooler_output[:1], alone.pooler_output])
    torch.testing.assert_close(imkern.fuse(model)(**batch).pooler_output, expected)


def test_neftunes_noise_keeps_the_size_that_the_padded_length_gives_it():
    model, batch = tiny_model().train(), padded_to(20, batch_of(5, 5))
    activate_neftune(model, 5.0)
    states = []
    for own in model, imkern.fuse(clone(model)):
        torch.manual_seed(1)
        states.append({"h": own(**batch)[0][:, :5]})
    assert_exact(*states)


@pytest.mark.parametrize("family", SERVED_FAMILIES)
def test_autocast(family):
    model, batch = tiny_model(family, dtype=torch.float32), batch_of(9, 5, 7)

    def flat(model, narrow):
        with torch.autocast("cpu", torch.bfloat16, enabled=narrow):
            return torch.cat([own.flatten() for own in results(model, batch).values()])

    truth = flat(model, False)
    # transformers' own first DeBERTa fails under autocast.
    eager = 0.01 if family == "deberta" else error(flat(model, True), truth)
    assert 1e-4 < error(flat(imkern.fuse(model, "cpu"), True), truth) < 2 * eager


@pytest.mark.parametrize("reentrant", [True, False])
@pytest.mark.parametrize("family", SERVED_FAMILIES)
def test_gradient_checkpointing_draws_the_same_dropout(family, reentrant):
    model, batch = imkern.fuse(classifier(family, dropout=0.2), "cpu").train(), batch_of(5, 2)
    if not model.supports_gradient_checkpointing:
        pytest.skip("transformers has none for this family")
    torch.manual_seed(1)
    expected = results(clone(model), batch)
    model.gradient_checkpointing_enable({"use_reentrant": reentrant})
    torch.manual_seed(1)
    assert_exact(results(model, batch), expected)


@pytest.mark.skipif(not SLOW, reason="one with LoRA is compiled: set IMKERN_SLOW=1")
@pytest.mark.parametrize("family", SERVED_FAMILIES)
def test_it_compiles_as_one_graph(family):
    torch.compiler.reset()
    model, batch = classifier(family, layers=1), padded_to(8, batch_of(5, 2))
    expected = results(clone(model), batch)
    imkern.fuse(model, "cpu").compile(backend="aot_eager", fullgraph=True)
    assert_exact(results(model, batch), expected)


def test_columns_of_padding_are_cut_off_unless_a_hook_would_see_that():
    model, batch = imkern.fuse(tiny_model(), "cpu"), padded_to(150, batch_of(5, 2))
    with torch.profiler.profile(record_shapes=True) as profile:
        last, pooled = model(**batch, return_dict=False)
    norms = [event for event in profile.events() if event.name == "aten::layer_norm"]
    assert [event.input_shapes[0] for event in norms] == [[2, 5, 24]]
    model.embeddings.register_forward_hook(lambda _, __, y: y + torch.zeros(2, 150, 24))
    assert_exact(dict(enumerate(model(**batch, return_dict=False))), {0: last, 1: pooled})


@pytest.mark.parametrize("head", ["AutoModelForMaskedLM", "AutoModelForSequenceClassification"])
def test_gradients_on_pages_of_their_own(head, monkeypatch):
    """A masked-language head shares the words' table, and the padding's row gets no gradient."""
    monkeypatch.setattr(zeros, "_LARGE", 128)
    model, batch = tiny_model(head=head), batch_of(5, 2)
    batch["input_ids"][0, 1:4] = torch.tensor([0, 7, 7])
    fused = imkern.fuse(clone(model), "cpu")
    assert_exact(results(fused, batch), results(model, batch))
    weights = fused.bert.encoder.layer[0].output.dense, fused.get_input_embeddings()
    for module in weights[: 1 if "LM" in head else 2]:
        assert not module.weight.grad.untyped_storage().resizable()


@pytest.mark.parametrize("lengths", [(9, 4), (4,)])
def test_a_loss_that_reads_padding_is_named(lengths):
    model, batch = tiny_model(head="AutoModelForMaskedLM"), padded_to(9, batch_of(*lengths))
    fused, labels = imkern.fuse(clone(model)), batch["input_ids"]
    with pytest.warns(RuntimeWarning, match="reads the hidden states of padding"):
        fused(**batch, labels=labels).loss.backward()
    batch["labels"] = labels.masked_fill(batch["attention_mask"] == 0, -100)
    assert_exact(results(fused, batch), results(model, batch))


def test_a_batch_of_cotangents_takes_ordinary_zeros(monkeypatch):
    monkeypatch.setattr(zeros, "_LARGE", 128)
    table, index = torch.randn(40, 8, requires_grad=True), torch.tensor([3, 3, 5])
    cotangents = torch.randn(2, 3, 8)
    got, expected = (
        torch.autograd.grad(rows, table, cotangents, is_grads_batched=True)
        for rows in (zeros.gathered(table, index), table[index])
    )
    torch.testing.assert_close(got, expected)


@pytest.mark.parametrize("family", ["bert", "modernbert"])
def test_the_last_layers_backward_pass_skips_the_rows_that_no_loss_reads(family, monkeypatch):
    found = []
    monkeypatch.setattr(ops, "read_rows", lambda dh: found.append(read_rows(dh)) or found[-1])
    model, batch = classifier(family, classifier_pooling="cls"), batch_of(5, 2, 4)
    assert_exact(results(imkern.fuse(clone(model), "cpu"), batch), results(model, batch))
    assert [rows if rows is None else rows.tolist() for rows in found] == [[0, 5, 7], None]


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
    [
        (gpt2, "family 'gpt2'"),
        (lambda: tiny_model(is_decoder=True), "is a decoder"),
        (lambda: tiny_model(head="AutoModelForQuestionAnswering"), "states of padding"),
    ],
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
