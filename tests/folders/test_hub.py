"""A hub name gives the answers of one commit, or is refused."""

import json
import pickle
import shutil
import threading
from pathlib import Path
from types import SimpleNamespace

import huggingface_hub
import numpy
import pytest
import torch
import transformers
from huggingface_hub import constants
from sentence_transformers import SentenceTransformer
from sentence_transformers.sentence_transformer import modules
from transformers import AutoModel, AutoModelForSequenceClassification, AutoTokenizer

import imkern
from imkern import ImkernError
from imkern.on_transformers.loading import load_embedder
from imkern.runtime.certificates.stored import folder_of
from imkern.runtime.folders.folder import Folder
from tests.folders.hub import NAME, Hub
from tests.support import command, save, sentences, tiny_classifier, tiny_model, write_rows
from tests.warp.cases import TOKENIZER, problem

pytestmark = pytest.mark.usefixtures("without_a_gpu")
TEXTS = sentences(3)


@pytest.fixture(scope="module")
def saved(tmp_path_factory):
    torch.manual_seed(0)
    root = tmp_path_factory.mktemp("saved")
    encoder = modules.Transformer(save(tiny_model(dtype=torch.float32), root / "encoder"))
    after = modules.Pooling(24, "cls"), modules.Dense(24, 5), modules.Normalize()
    embedder = SentenceTransformer(modules=[encoder, *after], device="cpu")
    embedder.save(str(root / "embedder"), create_model_card=False)
    save(model := tiny_classifier(), root / "stock")
    imkern.repair(model, TOKENIZER, *problem(model, 2, 4)).save(root / "repaired")
    return root


@pytest.fixture
def hub(monkeypatch, tmp_path):
    server = Hub()
    threading.Thread(target=server.serve_forever, args=(0.01,)).start()
    template = server.url + "/{repo_id}/resolve/{revision}/{filename}"
    monkeypatch.setattr(constants, "ENDPOINT", server.url)
    monkeypatch.setattr(constants, "HUGGINGFACE_CO_URL_TEMPLATE", template)
    monkeypatch.setattr(constants, "HF_HUB_CACHE", str(tmp_path / "cache"))
    monkeypatch.setattr(constants, "HF_HUB_OFFLINE", False)
    monkeypatch.setattr(constants, "HF_HUB_DISABLE_IMPLICIT_TOKEN", True)
    monkeypatch.setattr(huggingface_hub.hf_api.api, "endpoint", server.url)
    monkeypatch.setattr(transformers.utils.hub, "_hf_api", None, raising=False)
    monkeypatch.setattr(huggingface_hub.utils._http, "time", SimpleNamespace(sleep=lambda _: None))
    monkeypatch.chdir(tmp_path)
    yield server
    server.shutdown()
    server.server_close()


def go_offline():
    constants.HF_HUB_OFFLINE = True  # which the fixture restores


def answers(name, **options):
    model = imkern.load(name, **options)
    return model.embed(TEXTS) if Folder.open(name).file("modules.json") else model.logits(TEXTS)


@pytest.mark.parametrize("kind", ["embedder", "repaired"])
def test_a_cache_that_transformers_filled_is_refused_offline(kind, hub, saved):
    hub.push(saved / kind)
    AutoModel.from_pretrained(NAME), AutoTokenizer.from_pretrained(NAME)
    go_offline()
    with pytest.raises(ImkernError, match="Run this once with the hub in reach"):
        imkern.load(NAME)
    with pytest.raises(ImkernError, match="cannot be known"):
        folder_of(imkern.from_pretrained(NAME))  # which itself needs no file that is missing


@pytest.mark.parametrize("kind", ["embedder", "repaired"])
@pytest.mark.parametrize("fill", [imkern.load, huggingface_hub.snapshot_download])
def test_a_cache_that_imkern_or_a_whole_download_filled_loads_offline(kind, fill, hub, saved):
    hub.push(saved / kind)
    fill(NAME)
    go_offline()
    numpy.testing.assert_array_equal(answers(NAME), answers(saved / kind))
    assert imkern.from_pretrained(NAME).name_or_path == NAME


@pytest.mark.parametrize("status", [429, 503])
def test_a_cached_model_asks_a_failing_hub_once(status, hub, saved):
    hub.push(saved / "embedder")
    expected = imkern.load(NAME).embed(TEXTS)
    hub.failure, hub.requests = status, []
    numpy.testing.assert_array_equal(imkern.load(NAME).embed(TEXTS), expected)
    assert len(hub.requests) == 1


def test_a_file_that_a_failing_hub_withholds_is_not_absent(hub, saved):
    hub.push(saved / "repaired")
    folder, hub.failure = Folder.open(NAME), 503
    with pytest.raises(ImkernError, match=r"may have the file certificate\.json"):
        folder.file("certificate.json")


def test_a_hub_that_lists_no_files_is_asked_for_each(hub, saved, monkeypatch):
    hub.push(saved / "embedder")
    answer = hub.answer
    monkeypatch.setattr(
        hub, "answer", lambda path: (403, {}, b"") if "/tree/" in path else answer(path)
    )
    settings = load_embedder(Folder.open(NAME), torch.device("cpu"))[2]
    assert (settings.pooling, "sentence_bert_config.json" in hub.downloads()) == (["cls"], True)
    numpy.testing.assert_array_equal(answers(NAME), answers(saved / "embedder"))


def test_only_what_is_read_is_fetched(hub, saved):
    shutil.copytree(saved / "embedder", "big")
    unread = "pytorch_model.bin", "onnx/model.onnx", "onnx/config.json", "model.fp16.safetensors"
    for name in (*unread, "2_Dense/pytorch_model.bin", "train.json"):
        Path("big", name).parent.mkdir(exist_ok=True)
        Path("big", name).write_text(name)
    hub.push("big")
    imkern.load(NAME)
    needed = {str(path.relative_to(saved / "embedder")) for path in saved.glob("embedder/**/*.*")}
    assert hub.downloads() == needed
    path, hub.requests = Folder.open(NAME).path, []
    SentenceTransformer(str(path), device="cpu")
    assert not hub.requests


@pytest.mark.parametrize("name", [NAME, "pickled"])
def test_a_pickle_is_refused_and_no_conversion_is_sought(name, hub, saved, capsys):
    shutil.copytree(saved / "stock", "pickled")
    Path("pickled/model.safetensors").rename("pickled/pytorch_model.bin")
    hub.push("pickled")
    for load in imkern.load, imkern.from_pretrained:
        with pytest.raises(FileNotFoundError, match=r"never loads a pickle.*save_pretrained"):
            load(name)
    rows = write_rows(Path("a.jsonl"), [{"text": "a", "label": 0}, {"text": "the", "label": 1}])
    for words in ("diagnose", name), ("train", name, rows, "--out", "o", "--set-aside", 0):
        assert "never loads a pickle" in command(capsys, *words)[2]
    assert all(("/resolve/" in path or "/tree/" in path) for _, path in hub.requests)
    assert not [path for _, path in hub.requests if path.endswith((".bin", ".safetensors"))]


def test_a_folder_keeps_its_commit_when_the_branch_moves(hub, saved):
    first, folder = hub.push(saved / "repaired"), Folder.open(NAME)
    loaded = imkern.load(NAME)
    second = hub.push(saved / "stock")
    assert (folder.commit, Folder.open(NAME).commit) == (first, second)
    assert folder.file("patch.safetensors")
    again = pickle.loads(pickle.dumps(loaded))
    numpy.testing.assert_array_equal(again.logits(TEXTS), answers(saved / "repaired"))


def test_a_revision_chooses_the_model(hub, saved, capsys):
    hub.push(saved / "stock"), hub.push(saved / "repaired", "fixed")
    for revision, kind in (None, "stock"), ("fixed", "repaired"):
        numpy.testing.assert_array_equal(answers(NAME, revision=revision), answers(saved / kind))
    words = "verify", NAME, "--evidence", saved / "repaired.evidence", "--json"
    assert json.loads(command(capsys, *words, "--revision", "fixed")[1])["rows"] == 6
    assert "has no revision 'lost'" in command(capsys, *words, "--revision", "lost")[2]
    with pytest.raises(ImkernError, match="local folder, which has no revision"):
        imkern.load(saved / "stock", revision="fixed")
    with pytest.raises(FileNotFoundError, match="not a saved model here"):
        imkern.load("acme/other")


@pytest.mark.parametrize(
    "load", [imkern.from_pretrained, AutoModelForSequenceClassification.from_pretrained]
)
def test_a_live_model_finds_the_repair_of_its_own_revision(load, hub, saved):
    hub.push(saved / "stock")
    commit = hub.push(saved / "repaired", "fixed")
    stock, repaired = load(NAME), load(NAME, revision="fixed")
    assert (folder_of(stock), folder_of(repaired).commit) == (None, commit)


def test_an_origin_that_cannot_be_known_is_refused(hub, saved):
    hub.push(saved / "stock")
    commit, load = hub.push(saved / "repaired", "fixed"), AutoModel.from_pretrained
    ours = imkern.from_pretrained(NAME, revision="fixed", cache_dir="elsewhere", token="secret")
    assert (folder_of(ours).commit, b"secret" in pickle.dumps(ours)) == (commit, False)
    unknown = [load(NAME, revision="fixed", cache_dir="elsewhere")]
    unknown.append(load(shutil.copytree(saved / "repaired", "gone")))
    shutil.rmtree("gone")
    for model in unknown:
        with pytest.raises(ImkernError, match="cannot be known"):
            folder_of(model)
    load(NAME), (cast := load(NAME, revision="fixed", dtype=torch.bfloat16))
    with pytest.raises(ImkernError, match="has the weights of none"):
        folder_of(cast)
    assert folder_of(tiny_classifier()) is None


def test_a_local_folder_outlasts_a_moved_link_and_names_no_file_outside(saved, tmp_path):
    (link := tmp_path / "current").symlink_to(saved / "repaired")
    folder = Folder.open(link)
    link.unlink(), link.symlink_to(saved / "stock")
    assert folder.file("certificate.json")
    with pytest.raises(ImkernError, match="lies outside"):
        folder.inside("../stock").file("config.json")
