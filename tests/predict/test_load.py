"""`imkern.load`."""

import json
import pickle
from concurrent.futures import ThreadPoolExecutor
from itertools import permutations

import datasets
import numpy
import pandas
import peft
import pytest
import torch
import transformers
from safetensors.torch import load_file, save_file
from sentence_transformers import SentenceTransformer
from sentence_transformers.sentence_transformer import modules

import imkern
from imkern import ImkernError
from imkern.on_transformers.spelling import with_spelling
from imkern.runtime.folders.checkpoint import Checkpoint
from imkern.runtime.text.lexicon import Lexicon
from tests.judging import run_python
from tests.support import (
    WORDS,
    command,
    save,
    sentences,
    tiny_classifier,
    tiny_model,
    tiny_tokenizer,
    write_rows,
)

pytestmark = [
    pytest.mark.usefixtures("without_a_gpu"),
    pytest.mark.filterwarnings("ignore:imkern has no .* instructions"),
    pytest.mark.filterwarnings("ignore:Texts truncated"),
]
TEXTS = [*sentences(7), "a", " ".join(WORDS * 5)]
TAGS = ["O", "B-PER", "I-PER", "B-LOC", "I-LOC", "MISC"]


def alone(model, text):
    batch = tiny_tokenizer()([text], return_tensors="pt", truncation=True, max_length=160)
    return model(**batch).logits[0].detach().numpy()


def tagger(family="bert"):
    return tiny_model(
        family, "AutoModelForTokenClassification", torch.float32, id2label=dict(enumerate(TAGS))
    )


@pytest.fixture(scope="module")
def folder(tmp_path_factory):
    torch.manual_seed(0)
    return save(imkern.apply(tiny_classifier(labels=3)), tmp_path_factory.mktemp("classifier"))


def test_logits_of_texts_and_pairs_are_the_models(folder):
    loaded, model, texts = (
        imkern.load(folder),
        imkern.from_pretrained(folder),
        [*TEXTS, ("a film", "bad")],
    )
    assert isinstance(loaded._model.model, Checkpoint)
    logits = loaded.logits(texts)
    assert (logits.dtype, loaded.labels) == (numpy.float32, ["LABEL_0", "LABEL_1", "LABEL_2"])
    numpy.testing.assert_allclose(logits, [alone(model, one) for one in texts], atol=1e-5)
    assert numpy.array_equal(loaded.logits(texts[2]), logits[2:3])
    assert numpy.array_equal(loaded.logits(pandas.Series(TEXTS, index=range(9, 0, -1))), logits[:9])
    assert (loaded.logits([]).shape, loaded.predict([])) == ((0, 3), [])
    assert 0 < abs(imkern.load(folder, "int8").logits(texts) - logits).max() < 0.2


@pytest.mark.parametrize(
    "make",
    [
        lambda: tiny_classifier("deberta-v2", thresholds={"LABEL_1": 0.9}),
        lambda: tiny_classifier(labels=3, problem_type="multi_label_classification"),
        lambda: tiny_classifier("mpnet", labels=1),
        tagger,
    ],
    ids=["thresholded", "multi-label", "reranker", "tagger"],
)
def test_predict_is_what_the_command_prints(make, capsys, tmp_path):
    saved = save(model := make(), tmp_path / "model")
    texts = [(one, "a film") for one in TEXTS] if model.num_labels == 1 else TEXTS
    rows = [
        {"query": t[0], "passage": t[1]} if isinstance(t, tuple) else {"text": t} for t in texts
    ]
    status, out, _ = command(
        capsys, "predict", saved, write_rows(tmp_path / "rows.jsonl", rows), "--json"
    )
    found = imkern.load(saved).predict(texts)
    assert (status, found) == (0, json.loads(out)["predictions"])
    assert [one["truncated"] for one in found] == [False] * 8 + [make is not tagger]


def pieces_tokenizer(marked):
    """One whose vocabulary marks the pieces within a word, or one that marks each word's start."""
    letters = "abcdefghijklmnopqrstuvwxyz.,"
    if marked:
        words = [
            "[PAD]",
            "[UNK]",
            "[CLS]",
            "[SEP]",
            "[MASK]",
            *letters,
            *(f"##{one}" for one in letters),
        ]
        return transformers.BertTokenizer({word: i for i, word in enumerate(words)})
    special = ["[PAD]", "[CLS]", "[SEP]", "[UNK]", "[MASK]"]
    pieces = [*special, "▁", *letters, *(f"▁{one}" for one in "abcf")]
    return transformers.DebertaV2Tokenizer([(piece, -1.0) for piece in pieces])


@pytest.mark.filterwarnings("ignore:Tokenizer does not support real words")
@pytest.mark.parametrize(("family", "marked"), [("bert", True), ("deberta-v2", False)])
def test_entities_have_the_spans_of_the_pipeline(family, marked, tmp_path):
    model, tokenizer = tagger(family), pieces_tokenizer(marked)
    model.resize_token_embeddings(64, mean_resizing=False).weight.data.normal_()
    model.save_pretrained(tmp_path), tokenizer.save_pretrained(tmp_path)
    # Without marks, the pipeline joins words at a newline or a comma, and starts them at a space.
    # It also takes a space that is a token by itself for a word.
    plain = (
        sentences(12) if marked else [*map(" ".join, permutations(["bad", "city", "a", "film"]))]
    )
    texts = [*plain, *["Café  au\nlait, 你好 film.bad 😀 x", " a "] * marked, "b", ""]
    loaded = imkern.load(tmp_path)
    theirs = transformers.pipeline(
        "ner", model=model, tokenizer=tokenizer, aggregation_strategy="first"
    )
    ours, spans = [one["entities"] for one in loaded.predict(texts)], 0
    for text, found, expected in zip(texts, ours, theirs(texts), strict=True):
        for entity in expected:
            entity["start"] += text[entity["start"]] == " "
        kept = "entity_group", "start", "end"
        assert [[e[k] for k in kept] for e in found] == [[e[k] for k in kept] for e in expected]
        assert [e["score"] for e in found] == pytest.approx(
            [e["score"] for e in expected], abs=1e-5
        )
        spans += len(found)
    assert spans > 20
    logits, batch = (
        loaded.logits(texts[:2]),
        tokenizer(texts[:2], padding=True, return_tensors="pt"),
    )
    expected = model(**batch).logits * batch["attention_mask"][..., None]
    numpy.testing.assert_allclose(logits, expected.detach(), atol=1e-5)


def sentence_folder(path, family, after, **options):
    encoder = modules.Transformer(save(tiny_model(family, dtype=torch.float32), path / "encoder"))
    encoder.max_seq_length = 12
    SentenceTransformer(modules=[encoder, *after], device="cpu", **options).save(
        str(path / "whole")
    )
    return str(path / "whole")


MODES = ("cls", "max", "mean", "mean_sqrt_len_tokens", "weightedmean", "lasttoken")


@pytest.mark.parametrize(
    ("family", "after", "direct"),
    [
        ("mpnet", lambda: [modules.Pooling(24), modules.Normalize()], True),
        ("modernbert", lambda: [modules.Pooling(24, "cls"), modules.Dense(24, 9)], True),
        (
            "bert",
            lambda: [modules.Pooling(24, MODES, include_prompt=False), modules.LayerNorm(144)],
            True,
        ),
        ("bert", lambda: [modules.Pooling(24), modules.Dense(24, 9, use_residual=True)], False),
    ],
)
def test_embed_is_what_sentence_transformers_gives(family, after, direct, tmp_path):
    prompts = {"query": "a film ", "other": "the "}
    options = {"prompts": prompts, "default_prompt_name": "query", "truncate_dim": 140}
    saved = sentence_folder(tmp_path, family, after(), **options)
    ours, theirs = imkern.load(saved), SentenceTransformer(saved, device="cpu")
    assert isinstance(ours._model.model, Checkpoint) == direct
    for texts, name in (TEXTS, None), (TEXTS, "other"), (TEXTS, "document"), (" a film ", None):
        expected = theirs.encode(texts, prompt_name=name)
        numpy.testing.assert_allclose(
            ours.embed(texts, prompt_name=name), expected, atol=1e-5, strict=True
        )
    assert ours.embed([]).shape == (0, len(expected))


def test_pooling_in_the_files_of_earlier_versions_and_with_no_files(tmp_path):
    saved = sentence_folder(tmp_path, "bert", [modules.Pooling(24)])
    flags = {"pooling_mode_mean_tokens": True, "pooling_mode_cls_token": True}
    (tmp_path / "whole/1_Pooling/config.json").write_text(
        json.dumps({"word_embedding_dimension": 24} | flags)
    )
    (tmp_path / "whole/sentence_bert_config.json").write_text(
        '{"max_seq_length": 7, "do_lower_case": false}'
    )
    for name in saved, str(tmp_path / "encoder"):
        expected = SentenceTransformer(name, device="cpu").encode(TEXTS)
        numpy.testing.assert_allclose(imkern.load(name).embed(TEXTS), expected, atol=1e-5)


def test_an_adapter_and_a_family_with_no_kernels_load_through_transformers(tmp_path):
    model = imkern.from_pretrained(save(imkern.apply(tiny_classifier()), tmp_path / "base"))
    lora = peft.LoraConfig(target_modules=["query"], init_lora_weights=False, task_type="SEQ_CLS")
    adapted = peft.get_peft_model(model, lora).eval()
    logits = imkern.load(save(adapted, tmp_path / "adapter")).logits(TEXTS)
    numpy.testing.assert_allclose(logits, [alone(adapted, one) for one in TEXTS], atol=1e-5)
    saved = save(other := tiny_classifier("megatron-bert"), tmp_path / "other")
    with pytest.warns(RuntimeWarning, match="no kernels for the family"):
        logits = imkern.load(saved).logits(TEXTS)
    numpy.testing.assert_allclose(logits, [alone(other, one) for one in TEXTS], atol=1e-5)
    for options in {"precision": "int8"}, {"backend": "cpu"}:
        with pytest.raises(ImkernError, match="no kernels for the family"):
            imkern.load(saved, **options)


def test_a_known_family_needs_none_of_transformers_models_and_hooks_nothing(tmp_path):
    imkern.apply(tiny_classifier()).save_pretrained(spelt := tmp_path / "spelt")
    with_spelling(tiny_tokenizer(), Lexicon(WORDS, spared=())).save_pretrained(spelt)
    embedder = sentence_folder(tmp_path, "mpnet", [modules.Pooling(24)])
    stock = save(tiny_classifier(), tmp_path / "stock")
    script = f"""
import sys, imkern
model = imkern.load({str(spelt)!r})
assert (model.logits(["the kitchn"]) == model.logits(["the kitchen"])).all()
imkern.load({embedder!r}).embed(["a"])
print([*{{"transformers.modeling_utils", "sentence_transformers"}} & sys.modules.keys()])

import transformers
from transformers.activations import ACT2FN
kinds = transformers.PreTrainedModel, transformers.PreTrainedTokenizerBase
before, names = [dict(vars(kind)) for kind in kinds], set(ACT2FN)
imkern.optimize(stock := imkern.from_pretrained({stock!r})), imkern.optimize(stock, frozen=True)
imkern.load({str(spelt)!r}), imkern.repair, imkern.harden, imkern.diagnose, imkern.apply
import imkern.runtime.serving.server
print(before == [dict(vars(kind)) for kind in kinds], names == set(ACT2FN))
imkern.apply(stock)
print(sorted(name for name, one in vars(kinds[0]).items() if before[0][name] is not one))
"""
    lines = run_python("-c", script).splitlines()
    assert lines == ["[]", "True True", "['post_init', 'save_pretrained']"]


def test_threads_get_their_own_answers(folder):
    model, texts = imkern.load(folder), sentences(200, longest=60)
    with ThreadPoolExecutor(4) as pool:
        assert [one for (one,) in pool.map(model.predict, texts)] == model.predict(texts)


def test_it_works_in_datasets_map_and_its_cache_sees_a_new_model(tmp_path):
    rows = write_rows(tmp_path / "rows.jsonl", [{"text": one} for one in TEXTS])
    data = datasets.Dataset.from_json(rows, cache_dir=str(tmp_path / "cache"))
    for _ in range(2):
        model = imkern.load(save(tiny_classifier(), tmp_path / "model"))
        expected = model.logits(TEXTS)  # so that the children inherit a team of threads

        def scored(batch, model=model):
            return {"logits": model.logits(batch["text"])}

        assert list(data.map(scored, batched=True, num_proc=2)["logits"]) == expected.tolist()
    sent = pickle.dumps(model)
    assert len(sent) < 2000
    save(tiny_classifier(), tmp_path / "model")
    with pytest.raises(ImkernError, match="have changed since it was loaded"):
        pickle.loads(sent)


def test_a_repaired_model_answers_only_where_its_certificate_holds(capsys, tmp_path):
    saved, out = save(tiny_classifier(), tmp_path / "model"), tmp_path / "repaired"
    wrong = imkern.load(saved).logits(TEXTS[:1]).argmin()
    rows = write_rows(tmp_path / "rows.jsonl", [{"text": TEXTS[0], "label": int(wrong)}])
    assert not command(capsys, "repair", saved, "--repair", rows, "--out", out, "--max-length=20")[
        0
    ]
    found = imkern.load(out).predict([TEXTS[0], " ".join(WORDS[:30])])
    assert (found[0]["label"], found[1]["truncated"]) == (f"LABEL_{wrong}", True)
    (tmp_path / "repaired.evidence").rename(tmp_path / "elsewhere")
    with pytest.raises(ImkernError, match="not made for int8"):
        imkern.load(out, "int8")
    assert imkern.load(out, "int8", verify=False).predict(TEXTS[0])


@pytest.mark.parametrize(
    ("texts", "message"),
    [
        (["a", None], "Text 1 is None"),
        ([float("nan")], "Text 0 is nan"),
        ([("a", "b", "c")], "a pair of strings"),
        (["half \ud83d"], "half of a character"),
        (b"bytes", "not a bytes"),
        ({"text": ["a"]}, "one column"),
        (pandas.DataFrame({"text": ["a"]}), "one column"),
        (None, "not a NoneType"),
    ],
)
def test_what_is_no_text_is_named(folder, texts, message):
    with pytest.raises(ImkernError, match=message):
        imkern.load(folder).predict(texts)


def test_other_mistakes_are_named(folder, tmp_path):
    embedder = save(tiny_model(dtype=torch.float32), tmp_path)
    for mistake, message in (
        (lambda: imkern.load(folder).embed(["a"]), "has a classification head"),
        (lambda: imkern.load(embedder).predict(["a"]), "Call embed"),
        (lambda: imkern.load(embedder).embed(["a"], prompt_name="x"), "must be one of"),
        (lambda: imkern.load(folder, "fp8"), "precision='fp8'"),
        (lambda: imkern.load(folder, device="abacus"), "not a device"),
    ):
        with pytest.raises(ImkernError, match=message):
            mistake()
    (tmp_path / "model.safetensors").write_bytes(b"cut short")
    with pytest.raises(ImkernError, match="are damaged"):
        imkern.load(embedder)


@pytest.mark.parametrize(
    ("file", "content"),
    [
        *(("config.json", one) for one in ("{}", "{", "[]", {"model_type": "vit"})),
        *(("config.json", {key: "x"}) for key in ("model_type", "hidden_act", "hidden_size")),
        ("config.json", {"id2label": {"a": "b"}}),
        ("config.json", {"num_attention_heads": 5}),
        ("config.json", {"num_attention_heads": 0}),
        ("config.json", {"num_hidden_layers": 3}),
        *(("tokenizer.json", one) for one in ("{", "{}")),
        ("tokenizer_config.json", "{"),
        ("model.safetensors.index.json", "{}"),
        ("model.safetensors.index.json", '{"weight_map": {"classifier.bias": "gone"}}'),
    ],
    ids=str,
)
def test_a_broken_folder_gets_one_line_from_a_command(file, content, tmp_path, capsys):
    saved, path = save(tiny_classifier(), tmp_path / "model"), tmp_path / "model" / file
    if isinstance(content, dict):
        content = json.dumps(json.loads(path.read_bytes()) | content)
    path.write_text(content)
    if "index" in file:
        path.with_name("model.safetensors").unlink()
    rows = write_rows(tmp_path / "rows.jsonl", [{"text": "a film", "label": 0}])
    for words in (
        ("predict", saved, rows),
        ("repair", saved, "--repair", rows, "--out", tmp_path / "o"),
    ):
        status, out, message = command(capsys, *words)
        assert (status, out, message.count("imkern: ")) == (1, "", 1)


@pytest.mark.parametrize("lost", ["classifier.bias", "bert.encoder.layer.1.output.dense.weight"])
def test_a_file_that_lacks_a_weight_is_refused(lost, tmp_path):
    saved, path = save(tiny_classifier(), tmp_path), tmp_path / "model.safetensors"
    kept = {name: one.clone() for name, one in load_file(path).items() if name != lost}
    save_file(kept, path)
    with pytest.raises(ImkernError, match=f"no weights for {lost}"):
        imkern.load(saved)
