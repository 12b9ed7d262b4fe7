"""`read_tokenizer` builds what `AutoTokenizer` does, and asks it only about unusual folders."""

import io
import json
import subprocess
import sys

import pytest
import sentencepiece
import transformers
from tokenizers import normalizers

from imkern import ImkernError
from imkern.on_transformers.spelling import load_tokenizer, with_spelling
from imkern.runtime.folders import tokenizers as reader
from imkern.runtime.folders.families import SERVED
from imkern.runtime.folders.folder import Folder
from imkern.runtime.folders.tokenizer_classes import DEFAULT_CLASSES
from tests.judging import ROOT
from tests.text.test_tokenizer import DECODER, with_added_tokens
from tests.text.tiny_tokenizers import CORPUS, KINDS, assert_alike, hard_texts, tiny, tokens_by

TEXTS = hard_texts(20)
CONFIG = "tokenizer_config.json"
MASK = {"content": "<mask>", "lstrip": True, "rstrip": True, "normalized": True}
SETTINGS = [
    {"do_lower_case": False, "add_prefix_space": False, "keep_accents": True, "max_len": 9},
    {"do_lower_case": True, "add_prefix_space": True, "strip_accents": False},
    {"tokenize_chinese_chars": False, "split_by_punct": True, "clean_up_tokenization_spaces": True},
    {"truncation_side": "left", "model_max_length": 77, "split_special_tokens": True},
    {"model_input_names": ["input_ids", "token_type_ids"], "extra_special_tokens": ["<e 1>"]},
    {"mask_token": MASK | {"__type": "AddedToken"}, "additional_special_tokens": ["New York"]},
    {"added_tokens_decoder": {"900": MASK | {"content": "New York", "special": False}}},
]


def write(path, fields):
    path.write_text(json.dumps(fields))


def saved(tokenizer, family, path):
    tokenizer.save_pretrained(path)
    write(path / "config.json", {"model_type": family})
    return path


@pytest.fixture
def alone(monkeypatch):
    """Reading a folder fails if it asks transformers."""
    monkeypatch.setattr(reader, "import_module", None)


def assert_reads_alike(path):
    assert_alike(reader.read_tokenizer(Folder.open(path)), load_tokenizer(Folder.open(path)), TEXTS)


@pytest.mark.usefixtures("alone")
@pytest.mark.parametrize("kind", KINDS)
def test_each_class_follows_its_settings_and_not_the_saved_steps(kind, tmp_path):
    tokenizer = with_added_tokens(kind)
    tokenizer.truncation_side = "left"
    tokenizer(["a"], truncation=True, max_length=7, padding="max_length")
    assert_reads_alike(saved(tokenizer, kind, tmp_path))
    name = {"tokenizer_class": f"{type(tokenizer).__name__}Fast".replace("BackendFast", "Backend")}
    for settings in SETTINGS:
        write(tmp_path / CONFIG, name | settings)
        assert_reads_alike(tmp_path)


@pytest.mark.usefixtures("alone")
@pytest.mark.parametrize("family", SERVED)
def test_a_family_has_its_usual_class(family, tmp_path):
    if family not in transformers.CONFIG_MAPPING:
        pytest.skip("this release of transformers lacks the family")
    made = (kind for kind in KINDS if type(tiny(kind)).__name__ == DEFAULT_CLASSES[family])
    (saved(tiny(next(made)), family, tmp_path) / CONFIG).unlink()
    assert_reads_alike(tmp_path)


@pytest.mark.usefixtures("alone")
@pytest.mark.parametrize(
    ("kind", "family", "name"),
    [
        ("xlm-roberta", "bert", "PreTrainedTokenizerFast"),
        ("xlm-roberta", "bert", "XLMRobertaTokenizer"),
        ("bert", "electra", "ElectraTokenizer"),
        ("bert", "roberta", "BertTokenizerFast"),
        ("bert", "modernbert", "DistilBertTokenizer"),
    ],
)
def test_a_folder_may_name_another_class(kind, family, name, tmp_path):
    write(saved(tiny(kind), family, tmp_path) / CONFIG, {"tokenizer_class": name})
    assert_reads_alike(tmp_path)


@pytest.mark.usefixtures("alone")
@pytest.mark.parametrize("kind", ["bert", "mpnet", "roberta", "deberta"])
def test_the_files_of_an_earlier_time_are_read(kind, tmp_path):
    tokenizer = tiny(kind)
    tokenizer.backend_tokenizer.model.save(str(tmp_path))
    write(tmp_path / "config.json", {"model_type": kind})
    assert_reads_alike(tmp_path)
    write(tmp_path / "added_tokens.json", {"New York": len(tokenizer), "<e 1>": len(tokenizer) + 1})
    special = {"mask_token": MASK, "additional_special_tokens": ["<e 1>"]}
    write(tmp_path / "special_tokens_map.json", special)
    assert_reads_alike(tmp_path)


@pytest.mark.parametrize(
    ("family", "name"),
    [("xlm-roberta", "sentencepiece.bpe"), ("deberta-v2", "spm"), ("albert", "spiece")],
)
def test_a_sentencepiece_model_is_read_alone_and_once_converted(family, name, tmp_path, request):
    model = io.BytesIO()
    sentencepiece.SentencePieceTrainer.train(
        sentence_iterator=iter(CORPUS),
        model_writer=model,
        vocab_size=80,
        hard_vocab_limit=False,
        control_symbols=["[CLS]", "[SEP]"],
        minloglevel=2,
        num_threads=1,
    )
    (tmp_path / f"{name}.model").write_bytes(model.getvalue())
    write(tmp_path / "config.json", {"model_type": family})
    assert_reads_alike(tmp_path)
    converted = saved(load_tokenizer(Folder.open(tmp_path)), family, tmp_path / "converted")
    request.getfixturevalue("alone")
    assert_reads_alike(converted)


@pytest.mark.parametrize(
    ("family", "settings"),
    [("bert", {"image_token": "New York"}), ("gpt2", {}), ("bert", {"tokenizer_class": "Other"})],
)
def test_transformers_reads_an_unusual_folder(family, settings, tmp_path):
    write(
        saved(tiny("roberta" if family == "gpt2" else "bert"), family, tmp_path) / CONFIG, settings
    )
    assert_reads_alike(tmp_path)


@pytest.mark.usefixtures("alone")
@pytest.mark.parametrize("kind", ["bert", "xlm-roberta", "modernbert"])
def test_a_hardened_folder_corrects(kind, tmp_path):
    assert_reads_alike(saved(with_spelling(tiny(kind), DECODER), kind, tmp_path))
    assert reader.read_tokenizer(Folder.open(tmp_path)).as_read("g00d f1lm") == "good film"


@pytest.mark.pretrained
@pytest.mark.usefixtures("alone")
@pytest.mark.parametrize(
    "name",
    [
        "sentence-transformers/all-MiniLM-L6-v2",
        "sentence-transformers/all-mpnet-base-v2",
        "FacebookAI/roberta-base",
        "dslim/bert-base-NER",
    ],
)
def test_a_published_tokenizer_is_read(name):
    theirs = transformers.AutoTokenizer.from_pretrained(name)
    assert_alike(reader.read_tokenizer(Folder.open(name)), theirs, TEXTS)


@pytest.mark.usefixtures("alone")
def test_every_stored_tokenizer_is_read():
    texts, formats = [("the fiml was goood",), ("the f o o d", "bad")], set()
    for path in (ROOT / "tests/stored").rglob(CONFIG):
        folder = Folder.open(path.parent)
        ours, theirs = reader.read_tokenizer(folder), load_tokenizer(folder)
        assert ours.cut(texts, 6)[0] == tokens_by(theirs, texts, truncation=True, max_length=6)
        formats.add(ours.spelling and ours.spelling.record()["format"])
    assert formats >= {None, 3, 4}


@pytest.mark.parametrize("kind", ["bert", "roberta", "albert", "deberta-v2"])
def test_lower_case_comes_before_the_tokenizers_own_steps(kind, tmp_path):
    theirs = tiny(kind, do_lower_case=kind == "albert")
    ours = reader.read_tokenizer(Folder.open(saved(theirs, kind, tmp_path)), lower_case=True)
    if kind != "albert":
        steps = [normalizers.Lowercase(), theirs.backend_tokenizer.normalizer]
        theirs.backend_tokenizer.normalizer = normalizers.Sequence(
            [s for s in steps if s is not None]
        )
    assert_alike(ours, theirs, TEXTS)
    upper, lower = ours.cut([("The FILM",), ("the film",)], 99)[0]
    assert upper == lower


@pytest.mark.parametrize(
    ("file", "content", "said"),
    [
        ("tokenizer.json", None, "has no tokenizer"),
        ("tokenizer.json", '{"model": ', "cannot be read as JSON"),
        ("tokenizer.json", '{"model": 3}', "cannot be read as a tokenizer"),
        (CONFIG, "[1]", "cannot be read as a tokenizer"),
        (CONFIG, '{"truncation_side": "up"}', "must be left or right"),
        (CONFIG, '{"imkern_spelling": {"format": 4}}', "is damaged"),
    ],
)
def test_a_damaged_tokenizer_is_refused(file, content, said, tmp_path):
    (saved(tiny("bert"), "bert", tmp_path) / file).unlink()
    if content:
        (tmp_path / file).write_text(content)
    with pytest.raises(ImkernError, match=said):
        reader.read_tokenizer(Folder.open(tmp_path))


def test_a_folder_is_read_with_only_the_libraries_that_it_needs(tmp_path):
    plain = saved(tiny("bert"), "bert", tmp_path / "plain")
    hardened = saved(with_spelling(tiny("bert"), DECODER), "bert", tmp_path / "hardened")
    program = """
import sys
from imkern.runtime.folders.folder import Folder
from imkern.runtime.folders.tokenizers import read_tokenizer
for path in sys.argv[1:]:
    read_tokenizer(Folder.open(path)).whole([("g00d café",)])[0].words
    print(*sorted({"torch", "transformers", "symspellpy", "regex"} & sys.modules.keys()))
"""
    printed = subprocess.check_output([sys.executable, "-c", program, plain, hardened], text=True)
    assert printed.splitlines() == ["", "regex"]
