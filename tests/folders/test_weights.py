"""On every road, each weight and saved setting is used or refused."""

import json
from pathlib import Path

import numpy
import psutil
import pytest
import torch
from safetensors.torch import load_file, save_file
from sentence_transformers import SentenceTransformer
from sentence_transformers.sentence_transformer import modules
from transformers import AutoModelForSequenceClassification

import imkern
from imkern import ImkernError
from imkern.on_transformers.loading import load_classifier, load_embedder, load_encoder
from imkern.runtime.data.rows import read_rows
from imkern.runtime.folders.folder import Folder
from imkern.runtime.folders.sentences import read_sentence_folder
from imkern.runtime.folders.weights import read_weights, renamed
from imkern.runtime.storage import checksums
from imkern.tools.training.machine import Machine
from imkern.tools.training.run import TrainingRun
from imkern.tools.training.settings import Training
from tests.support import (
    SERVED_FAMILIES,
    save,
    sentences,
    tiny_classifier,
    tiny_model,
    tiny_tokenizer,
    write_rows,
)

pytestmark = pytest.mark.usefixtures("without_a_gpu")
CPU, TEXTS = torch.device("cpu"), sentences(3)
QUERY = "encoder.layer.0.attention.self.query"
ADOPTED = {"nomic_bert", "gte", "jina_embeddings_v3"} & {*SERVED_FAMILIES}


@pytest.fixture(autouse=True)
def _in_a_folder(tmp_path, monkeypatch):
    monkeypatch.chdir(tmp_path)


def edit_weights(change, path="m/model.safetensors"):
    save_file(change({name: weight.clone() for name, weight in load_file(path).items()}), path)


def edit_json(path="m/config.json", **changes):
    Path(path).write_text(json.dumps(json.loads(Path(path).read_text()) | changes))


def add(*names):
    edit_weights(lambda weights: weights | {name: torch.ones(24) for name in names})


def rename(old, new):
    edit_weights(lambda weights: {name.replace(old, new, 1): w for name, w in weights.items()})


def drop(ending):
    edit_weights(lambda weights: {n: w for n, w in weights.items() if not n.endswith(ending)})


def train(name):
    rows = write_rows(Path("a.jsonl"), [{"text": "a", "label": 0}, {"text": "the", "label": 1}])
    return TrainingRun(Folder.open(name), read_rows(rows, most=2), Training(None), Machine(CPU))


def roads(classifier):
    yield imkern.load
    yield imkern.from_pretrained
    yield train
    yield lambda name: load_encoder(Folder.open(name), torch.float32, CPU)
    yield lambda name: (load_classifier if classifier else load_embedder)(Folder.open(name), CPU)


def saved(classifier):
    """Returns what its encoder's names start with."""
    save(tiny_classifier() if classifier else tiny_model(dtype=torch.float32), "m")
    return "bert." * classifier


FAULTS = {
    "no weights for .*intermediate": lambda base: rename("intermediate.dense", "mlp.gated_layers"),
    "inside torch.compile": lambda base: rename("", "_orig_mod."),
    "no weights for .*query.bias": lambda base: drop(f"{QUERY}.bias"),
    "does not use.*layer_norm_q": lambda base: add(f"{base}{QUERY}.layer_norm_q.weight"),
    r"does not use.*layer\.1": lambda base: edit_json(num_hidden_layers=1),
    "auto_map": lambda base: edit_json(auto_map={"AutoModel": "modeling_bert.JinaBertModel"}),
    "relative_key": lambda base: edit_json(position_embedding_type="relative_key"),
}


@pytest.mark.parametrize("classifier", [False, True], ids=["embedder", "classifier"])
@pytest.mark.parametrize("message", FAULTS)
def test_a_folder_that_would_answer_as_another_model_is_refused(message, classifier):
    FAULTS[message](saved(classifier))
    for load in roads(classifier):
        with pytest.raises(ImkernError, match=message):
            load("m")


@pytest.mark.parametrize("classifier", [False, True], ids=["embedder", "classifier"])
def test_harmless_leftovers_and_first_names_load(classifier):
    def answers():
        return getattr(imkern.load("m"), "logits" if classifier else "embed")(TEXTS)

    base, expected = saved(classifier), answers()
    add(f"{base}embeddings.position_ids", "cls.predictions.bias")
    rename("LayerNorm.weight", "LayerNorm.gamma"), rename("LayerNorm.bias", "LayerNorm.beta")
    if not classifier:
        drop(("pooler.dense.weight", "pooler.dense.bias"))
    numpy.testing.assert_array_equal(answers(), expected)
    for load in roads(classifier):
        load("m")


def test_a_classifier_may_leave_a_pooler_unread_but_no_part_of_its_head():
    save(tiny_classifier("roberta"), "m")
    add("roberta.pooler.dense.bias", "lm_head.bias")
    imkern.load("m"), load_classifier("m", CPU)
    add("crf.transitions")
    for load in imkern.load, lambda name: load_classifier(name, CPU):
        with pytest.raises(ImkernError, match=r"does not use.*crf"):
            load("m")
    train("m")  # which needs only the encoder


def test_a_family_without_kernels_is_checked_too():
    save(tiny_model("megatron-bert", dtype=torch.float32), "m")
    drop(f"{QUERY}.weight")
    with pytest.raises(ImkernError, match="no weights for"):
        imkern.load("m")


@pytest.mark.parametrize("biased", [False, True])
def test_the_config_says_which_biases_there_are(biased):
    save(tiny_classifier("modernbert", mlp_bias=biased), "m")
    edit_json(mlp_bias=not biased)
    with pytest.raises(ImkernError, match="does not use" if biased else "no weights for"):
        imkern.load("m")


def test_a_caller_may_ask_from_pretrained_for_another_depth_or_head():
    saved(True)
    options = {"num_hidden_layers": 1, "num_labels": 5, "ignore_mismatched_sizes": True}
    model = imkern.from_pretrained("m", **options)
    assert (len(model.bert.encoder.layer), model.classifier.out_features) == (1, 5)


def test_a_module_after_the_encoder_is_checked():
    encoder = modules.Transformer(save(tiny_model(dtype=torch.float32), "encoder"))
    whole = SentenceTransformer(modules=[encoder, modules.Pooling(24), modules.Dense(24, 5)])
    whole.save("m", create_model_card=False)
    edit_json("m/2_Dense/config.json", bias=False)
    with pytest.raises(ImkernError, match=r"2_Dense has weights .*linear\.bias"):
        imkern.load("m")


def test_do_lower_case_is_followed_without_the_library():
    save(tiny_model(dtype=torch.float32), "encoder")
    type(plain := tiny_tokenizer())(plain.get_vocab(), do_lower_case=False).save_pretrained(
        "encoder"
    )
    whole = SentenceTransformer(modules=[modules.Transformer("encoder"), modules.Pooling(24)])
    whole.save("m", create_model_card=False)
    edit_json("m/sentence_bert_config.json", do_lower_case=True)
    assert read_sentence_folder(Folder.open("m"))[0].lower_case
    found = imkern.load("m").embed("A Good FILM")
    numpy.testing.assert_allclose(found, whole.encode("a good film"), atol=1e-5)
    assert not numpy.allclose(found, whole.encode("A Good FILM"), atol=1e-3)


@pytest.mark.parametrize("family", sorted(ADOPTED))
def test_the_names_of_a_first_release_become_those_that_transformers_gives(family):
    tiny_classifier(family).save_pretrained("m", save_original_format=True)
    if family == "gte":
        rename("gte.", "new.")
    theirs = AutoModelForSequenceClassification.from_pretrained("m").state_dict()
    ours = dict(renamed(first := read_weights(Folder.open("m")), family))
    assert first.keys() != ours.keys() == theirs.keys()
    assert all((ours[name] == theirs[name].numpy()).all() for name in ours)


@pytest.mark.parametrize("dtype", [torch.float64, torch.float32, torch.float16, torch.bfloat16])
def test_a_mapped_weight_has_its_tensors_checksum_and_is_not_left_resident(dtype, tmp_path):
    save_file({"w": (weight := torch.randn(1100, 2048).to(dtype))}, "model.safetensors")
    (mapped,) = read_weights(Folder.open(tmp_path)).values()
    assert checksums.of_tensor(mapped) == checksums.of_tensor(weight)
    assert checksums.of_tensor(weight).startswith(f"{dtype}[1100, 2048]")
    maps = [m for m in psutil.Process().memory_maps() if m.path.startswith(str(tmp_path))]
    assert [m.rss for m in maps] == [0]
