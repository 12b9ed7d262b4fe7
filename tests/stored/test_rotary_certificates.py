"""One repair of a ModernBERT, with certificates of formats 4 and 3. Never regenerate them."""

import json
import shutil
import warnings
from pathlib import Path

import pytest

import imkern
from imkern import ImkernError
from imkern.on_transformers.live import LiveClassifier
from imkern.runtime.certificates.conditions import conditions_of, differences, unrecorded
from tests.support import command, tiny_classifier
from tests.warp.cases import TOKENIZER

pytestmark = pytest.mark.usefixtures("without_a_gpu")
FORMAT_6 = Path(__file__).with_name("format6")
OTHER_THETA = {"rope_parameters": {"full_attention": {"rope_theta": 2.0}}}


@pytest.fixture(autouse=True)
def _in_a_copy(tmp_path, monkeypatch):
    for folder in FORMAT_6.glob("rotary*"):
        shutil.copytree(folder, tmp_path / folder.name)
    monkeypatch.chdir(tmp_path)


def edit(folder, changes):
    path = Path(folder, "config.json")
    path.write_text(json.dumps(json.loads(path.read_text()) | changes))


def verified(capsys, folder):
    return json.loads(command(capsys, "verify", folder, "--json")[1])


@pytest.mark.parametrize("folder", ["rotary", "rotary_before"])
def test_each_holds(folder, capsys):
    found = verified(capsys, folder)
    assert (found["holds"], found["rows"], found["checked"]) == (True, 6, "rows")
    assert bool(found["unrecorded"]) == (folder == "rotary_before")


@pytest.mark.parametrize("changes", [OTHER_THETA, {"layer_types": ["full_attention"] * 2}], ids=str)
def test_a_changed_list_or_dict_is_refused_with_no_rows(changes, capsys):
    shutil.rmtree("rotary.evidence"), edit("rotary", changes)
    assert not verified(capsys, "rotary")["holds"]
    with pytest.raises(ImkernError, match=f"The config has {next(iter(changes))}="):
        imkern.load("rotary")


def test_the_same_setting_in_the_words_of_an_earlier_transformers_holds():
    shutil.rmtree("rotary.evidence")
    edit("rotary", {"rope_parameters": None, "layer_types": None, "global_rope_theta": 160000})
    with warnings.catch_warnings(action="error"):
        imkern.load("rotary")


def test_an_older_certificate_runs_its_rows_or_says_what_it_cannot_tell(capsys):
    edit("rotary_before", OTHER_THETA)
    with pytest.raises(ImkernError, match="below its margin"):
        imkern.load("rotary_before")
    shutil.rmtree("rotary_before.evidence")
    doubt = "cannot tell whether these settings have changed: layer_types; rope_parameters"
    with pytest.warns(UserWarning, match=doubt):
        imkern.load("rotary_before")
    printed = command(capsys, "verify", "rotary_before")[1]
    assert (doubt in printed, "that were certified" in printed) == (True, False)


@pytest.mark.parametrize(
    ("family", "key", "value"),
    [
        ("deberta-v2", "pos_att_type", ["c2p"]),
        ("deberta-v2", "share_att_key", True),
        ("albert", "num_hidden_layers", 3),
        ("bert", "is_decoder", True),
        ("megatron-bert", "layer_norm_eps", 0.1),
    ],
)
def test_other_settings_that_decide_answers(family, key, value):
    classifier = LiveClassifier(model := tiny_classifier(family), TOKENIZER)
    before = conditions_of(classifier)
    setattr(model.config, key, value)
    for pair in (before, after := conditions_of(classifier)), (after, before):
        (difference,) = differences(*pair)
        assert key in difference


def test_a_key_that_comes_with_a_later_transformers_is_a_doubt_only_in_an_unknown_family():
    for family, doubts in ("bert", []), ("megatron-bert", ["novel.scale"]):
        classifier = LiveClassifier(model := tiny_classifier(family), TOKENIZER)
        before, model.config.novel = conditions_of(classifier), {"scale": 2}
        assert not [*differences(before, conditions_of(classifier))]
        assert unrecorded(before, model.config) == doubts
