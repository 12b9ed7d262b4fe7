"""A folder's history, `imkern revert`, and the page for other people."""

import json
import shutil
from html.parser import HTMLParser

import pytest
import torch

import imkern
from imkern.runtime.storage.evidence import evidence_of
from imkern.tools.warp.reports import findings
from tests.judging import ROOT
from tests.support import clone, command, save, tiny_classifier
from tests.warp.cases import TOKENIZER, problem

HOSTILE = '<script>alert(1)</script><img src=x onerror="a">&amp;\u202e'


def files(folder):
    homes = enumerate((folder, evidence_of(folder)))
    found = ((n, home, path) for n, home in homes for path in home.rglob("*") if path.is_file())
    return {f"{n}/{path.relative_to(home)}": path.read_bytes() for n, home, path in found}


@pytest.fixture(scope="module")
def chain(tmp_path_factory):
    """Folders 0 to 3. The third repair follows the second without loading it."""
    torch.manual_seed(0)
    root = tmp_path_factory.mktemp("chain")
    save(tiny_classifier(layers=1), root / "0")
    for turn in 1, 2, 3:
        if turn < 3:
            model = imkern.from_pretrained(root / str(turn - 1))
        imkern.repair(model, TOKENIZER, *problem(model, turn, 3, turn)).save(root / str(turn))
    return root


def test_each_revert_gives_back_the_earlier_folder(chain, tmp_path, capsys):
    listed = json.loads(command(capsys, "revert", folder := chain / "3", "--list", "--json")[1])
    assert listed == json.loads((folder / "history.json").read_text())
    counts = [(one["repaired"], one["guarded"]) for one in listed["repairs"]]
    assert counts == [(1, 4), (2, 9), (3, 15)]
    for turn in "210":
        source, folder = folder, tmp_path / turn
        assert command(capsys, "revert", source, "--out", folder)[0] == 0
        ours, theirs = files(folder), files(chain / turn)
        assert ours.keys() == theirs.keys()
        # safetensors writes a patch's metadata in any order, and a tokenizer notes how it was read.
        exact = [name for name in ours if "patch" not in name and "tokenizer" not in name]
        assert [name for name in exact if ours[name] != theirs[name]] == []
    assert "not the output of a repair" in command(capsys, "revert", folder, "--list")[2]


def test_a_folder_of_format_1_reverts_alone_and_after_another_repair(tmp_path, capsys):
    old = ROOT / "tests/stored/format1"
    model = imkern.from_pretrained(old / "repaired")
    imkern.repair(model, TOKENIZER, problem(model, 1, 0)[0], margin=0.1).save(tmp_path / "2")
    for source, out in "21", "10":
        assert command(capsys, "revert", tmp_path / source, "--out", tmp_path / out)[0] == 0
    assert command(capsys, "verify", tmp_path / "1")[0] == 0
    states = (imkern.from_pretrained(one).state_dict() for one in (tmp_path / "0", old / "base"))
    torch.testing.assert_close(*states, rtol=0, atol=0)


@pytest.mark.parametrize(
    ("source", "target", "message"),
    [
        ("2/model.safetensors", "3/model.safetensors", "does not have this patch"),
        ("1/patch.safetensors", "3.evidence/earlier/2/patch.safetensors", "do not lead to"),
        (None, "3.evidence/earlier/1/patch.safetensors", "is gone"),
    ],
)
def test_a_spoilt_folder_is_not_reverted(chain, source, target, message, tmp_path, capsys):
    for name in "3", "3.evidence":
        shutil.copytree(chain / name, tmp_path / name)
    (path := tmp_path / target).unlink()
    if source:
        shutil.copy(chain / source, path)
    status, _, said = command(capsys, "revert", tmp_path / "3", "--out", tmp_path / "out")
    assert (status, message in said, (tmp_path / "out").exists()) == (1, True, False)


def test_a_damaged_earlier_report_is_named_and_can_be_removed(chain, tmp_path, capsys):
    for name in "2", "2.evidence":
        shutil.copytree(chain / name, tmp_path / name)
    report = json.loads((path := tmp_path / "2.evidence/earlier/1/report.json").read_text())
    report["options"]["margin"] = "one"
    path.write_text(json.dumps(report))
    words = "revert", tmp_path / "2", "--out", tmp_path / "out"
    status, _, said = command(capsys, *words)
    assert (status, "report.json of the earlier repair" in said) == (1, True)
    path.unlink()
    assert command(capsys, *words)[0] == 0


class Page(HTMLParser):
    def __init__(self, source):
        super().__init__()
        self.tags, self.words = [], ""
        self.feed(source)

    def handle_starttag(self, tag, attributes):
        self.tags.append((tag, dict(attributes)))

    def handle_data(self, data):
        self.words += data


def test_the_page_keeps_text_as_text_and_the_terminal_stays_short(tmp_path):
    model = tiny_classifier(labels=77, layers=1)
    model.config.id2label = {i: f"<b>{i}" for i in range(77)}
    repair, remain = problem(model, 2, 6)
    repair[0]["text"] += " a film" * 9 + HOSTILE  # so that most of its tokens are known
    unseen = [row for part in problem(model, 60, 20, seed=3) for row in part]
    result = imkern.repair(model, TOKENIZER, repair, remain, holdout=unseen, max_cost=100)
    result.save(tmp_path)
    page = Page((evidence_of(tmp_path) / "report.html").read_text())
    effects = result.report["side_effects"]
    assert HOSTILE.replace("\u202e", "\\u202e") in page.words
    assert not {"script", "b", "a", "link"} & {tag for tag, _ in page.tags}
    assert [found["src"][:15] for _, found in page.tags if "src" in found] == ["data:image/png;"]
    for words in "every margin holds", "What is not", effects["flipped"][0]["text"][0]:
        assert words in page.words
    assert "25.0% (16.8 to 35.5)" in page.words  # Wilson's, for 20 of 80
    assert len(effects["classes"]) > 40 > len(str(result).splitlines())


def test_radii_that_shrink_sharply_get_a_notice():
    model = tiny_classifier(layers=1)
    model.bert.pooler.dense.weight.data *= 0.02
    model.classifier.bias.data[0] += 2
    rows = problem(model, 3, 10)
    result = imkern.repair(clone(model), TOKENIZER, *rows)
    assert "The median radius of the remain rows fell from" in str(result)
    assert findings.shrunk_radii(imkern.repair(model, TOKENIZER, rows[1], rows[1]).rows) == []
