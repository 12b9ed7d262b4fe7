"""Forgetting rows, and keeping the others' guarantees through a hardening or under a hub name."""

import json
import shutil
import threading
from concurrent.futures import ThreadPoolExecutor
from contextlib import suppress
from pathlib import Path

import huggingface_hub.constants
import pytest
import torch
from transformers import AutoModelForSequenceClassification

import imkern
from imkern.runtime.folders.folder import Folder
from imkern.tools import forgetting
from imkern.tools.hardening import judge
from imkern.tools.warp.certify.verify import verify
from imkern.tools.warp.forgotten import Forgotten
from tests.commands.cases import reviews, write_csv
from tests.support import command, save, tiny_classifier, write_rows
from tests.warp.cases import TOKENIZER, problem

SECRET = "zorblat"
STORED = Path(__file__).parents[1] / "stored"


@pytest.fixture(scope="module")
def twice(tmp_path_factory):
    """The secret is in a row of the first repair, which the second inherits, and in a holdout."""
    torch.manual_seed(0)
    root, model = tmp_path_factory.mktemp("forget"), tiny_classifier(layers=1)
    save(model, root / "0")
    (row, other), remain = problem(model, 2, 3)
    row["text"] = f"{row['text']} {SECRET}"
    twin = {"text": f"{row['text']}s", "label": 1 - row["label"]}  # it has the same tokens
    imkern.repair(model, TOKENIZER, [row, other], [twin, *remain], cover="synonyms")
    wrong = problem(model, 2, 0, seed=1)[0]
    held = wrong[0] | {"text": f"{wrong[0]['text']} {SECRET}", "label": 1 - wrong[0]["label"]}
    result = imkern.repair(model, TOKENIZER, wrong[:1], holdout=[held], max_cost=100)
    assert SECRET in result.report["side_effects"]["flipped"][0]["text"][0]
    result.save(root / "2")
    texts = [f" {one['text'].upper()}" for one in (row, twin, held, {"text": "never given"})]
    write_rows(root / "gone.jsonl", [{"text": text} for text in texts])
    write_rows(root / "next.jsonl", wrong[1:])
    return root


@pytest.fixture(autouse=True)
def _in_a_copy(twice, tmp_path, monkeypatch):
    monkeypatch.chdir(shutil.copytree(twice, tmp_path / "copy"))


def files(folder):
    return {path: path.read_bytes() for path in Path(folder).rglob("*") if path.is_file()}


def quoting(folder, text=SECRET):
    return {path.name for path, held in files(folder).items() if text.encode() in held}


@pytest.mark.parametrize(
    ("options", "rows"), [("", 5), ("--out new", 5), ("--out new --repair next.jsonl", 6)]
)
def test_no_record_keeps_a_forgotten_row_and_the_others_hold(options, rows, capsys):
    model, out = files("2"), "new" if options else "2"
    assert quoting("2.evidence") == {"certificate.json", "report.json", "report.html"}
    status, printed, said = command(
        capsys, "repair", "2", "--forget", "gone.jsonl", *options.split()
    )
    assert (status, quoting(f"{out}.evidence"), files("2")) == (0, set(), model), said
    assert "--repair" in options or "had these rows: gone.jsonl, line 4." in printed
    assert Path(f"{out}.evidence").stat().st_mode & 0o777 == 0o700
    assert command(capsys, "revert", out, "--out", "back")[0] == 0
    for folder, count in (out, rows), ("back", rows - 1):
        assert (verify(folder)["problems"], verify(folder)["rows"]) == ([], count)


def test_two_runs_at_once_both_forget(monkeypatch):
    """Each waits before it writes, so without a lock both would have read the same rows."""
    rows = json.loads(Path("2.evidence/certificate.json").read_text())["rows"]
    texts, both, waited = [row["text"] for row in rows[:2]], threading.Barrier(2), set()

    def write_json(path, record, real=forgetting.write_json):
        if threading.get_ident() not in waited:
            waited.add(threading.get_ident())
            with suppress(threading.BrokenBarrierError):
                both.wait(0.5)
        real(path, record)

    def forget(text):
        return forgetting.forget(Folder.open("2"), Forgotten([{"text": text}]), None, None, None)

    monkeypatch.setattr(forgetting, "write_json", write_json)
    with ThreadPoolExecutor(2) as pool:
        assert [result["found"] for result in pool.map(forget, texts)] == [1, 1]
    assert [quoting("2.evidence", f'"{text}"') for text in texts] == [set(), set()]
    assert (verify("2")["problems"], verify("2")["rows"]) == ([], len(rows) - 2)


def test_a_later_repair_of_a_live_model_brings_no_row_back():
    model = imkern.from_pretrained("2")
    imkern.repair(model, TOKENIZER, "next.jsonl", forget="gone.jsonl")
    imkern.repair(model, TOKENIZER, problem(model, 1, 0, seed=2)[0]).save("new")
    assert len(json.loads(Path("new/history.json").read_text())["repairs"]) == 4
    assert quoting("new.evidence") == set()


def test_a_hardening_keeps_no_word_of_a_forgotten_row(capsys, monkeypatch):
    """Its table of spelling's changes has some, and so has the notice of an overridden row."""
    monkeypatch.setattr(judge.Comparison, "is_better", True)  # so that spelling is kept
    model = imkern.from_pretrained("0")
    (wrong,), _ = problem(model, 1, 0)
    must = wrong | {"text": f"{wrong['text']} a film {SECRET}"}
    imkern.repair(model, TOKENIZER, [must])
    must["label"] = 1 - must["label"]
    held = [{"text": f"{row['text']} the s.t.o.r.y"} for row in reviews(4, 3)]
    rows = [{"text": f"{row['text']} quuxly!"} for row in reviews(30)]
    options = {"attack": 2, "certify": 0}
    imkern.harden(
        model,
        TOKENIZER,
        rows,
        holdout=held,
        must_hold=[must],
        cover=(),
        training=False,
        max_cost=100,
        **options,
    ).save("hard")
    for words in SECRET, "s.t.o.r.y", "quuxly":
        assert quoting("hard.evidence", words) >= {"hardening.json", "hardening.html"}
    write_rows(Path("some.jsonl"), [{"text": row["text"]} for row in (must, *held, rows[0])])
    assert command(capsys, "repair", "hard", "--forget", "some.jsonl")[0] == 0
    assert quoting("hard.evidence") == quoting("hard.evidence", "s.t.o.r.y") == set()
    assert not quoting("hard.evidence", "quuxly") & {"hardening.json", "hardening.html"}


def test_every_row_can_be_forgotten(capsys):
    rows = json.loads(Path("2.evidence/certificate.json").read_text())["rows"]
    write_rows(Path("all.jsonl"), [{"text": row["text"]} for row in rows])
    assert command(capsys, "repair", "2", "--forget", "all.jsonl")[0] == 0
    assert (verify("2")["problems"], verify("2")["checked"]) == ([], "fingerprint")
    assert command(capsys, "repair", "2", "--repair", "next.jsonl", "--out", "new")[0] == 0


@pytest.mark.parametrize("name", ["format1/repaired", "format2/repaired"])
def test_a_folder_of_an_earlier_release_forgets_too(name, capsys):
    folder = Path(shutil.copytree(STORED / name, "old"))
    text = json.loads((folder / "certificate.json").read_text())["rows"][0]["text"]
    assert quoting(folder, f'"{text}"')
    write_rows(Path("one.jsonl"), [{"text": text}])
    assert command(capsys, "repair", folder, "--forget", "one.jsonl")[0] == 0
    assert quoting(folder, f'"{text}"') == quoting(folder, f">{text}<") == set()
    assert verify(folder)["problems"] == []


@pytest.mark.parametrize(
    ("words", "message"),
    [
        ("2 --out new", "--repair is needed"),
        ("2 --forget gone.jsonl --remain next.jsonl", "repairs nothing"),
        ("0 --forget gone.jsonl", "Name the evidence"),
        ("2 --forget next.jsonl --repair next.jsonl --out new", "and to be forgotten"),
    ],
)
def test_what_cannot_be_meant_is_refused(words, message, capsys):
    before = files(".")
    assert message in command(capsys, "repair", *words.split())[2]
    assert files(".") == before


def test_hardening_repairs_the_certified_rows_again(capsys):
    rows = [{"text": row["text"]} for row in reviews(60)]
    words = "harden", "2", write_csv(Path("rows.csv"), rows), "--out", "hard", "--max-cost", "100"
    options = "--attack 4 --queries 4 --certify 0 --epochs 2 --learning-rate 3e-3"
    status, _, said = command(capsys, *words, *options.split())
    assert status == 0, said

    def guarded(folder):
        found = json.loads(Path(f"{folder}.evidence/certificate.json").read_text())["rows"]
        return {
            row["text"]: (row["label_id"], row["margin"], len(row.get("covers", ())))
            for row in found
        }

    now = guarded("hard")
    assert verify("hard")["problems"] == []
    for text, (label, margin, covers) in guarded("2").items():
        assert (now[text][0], now[text][1] >= margin, now[text][2]) == (label, True, covers)

    report = json.loads(Path("hard.evidence/hardening.json").read_text())["results"]
    (attacked,) = report["examples"][0]["text"]
    write_rows(Path("one.jsonl"), [{"text": attacked}])
    assert command(capsys, "repair", "hard", "--forget", "one.jsonl")[0] == 0
    assert quoting("hard.evidence", attacked) == set()


@pytest.fixture
def cache(monkeypatch):
    """Puts a folder into the cache as a commit of acme/filter, as `hf download` would."""
    home = Path("hub/models--acme--filter").resolve()
    monkeypatch.setattr(huggingface_hub.constants, "HF_HUB_CACHE", str(home.parent))
    monkeypatch.setattr(huggingface_hub.constants, "HF_HUB_OFFLINE", True)

    def add(folder, commit, branch):
        shutil.copytree(folder, home / "snapshots" / commit)
        listed = {file.name: {"size": 0, "blob_id": ""} for file in Path(folder).iterdir()}
        tree = json.dumps({"format_version": 1, "files": listed})
        for name, text in (f"refs/{branch}", commit), (f"trees/{commit}.json", tree):
            (home / name).parent.mkdir(exist_ok=True)
            (home / name).write_text(text)

    return add


def test_a_hub_name_is_guarded_with_its_evidence(cache, capsys):
    cache("2", "a" * 40, "main")
    words = "repair", "acme/filter", "--repair", "next.jsonl", "--out", "new"
    assert "--drop-guards" in command(capsys, *words)[2]
    status, _, said = command(capsys, *words, "--evidence", "2.evidence")
    assert (status, verify("new")["rows"]) == (0, 7), said
    assert len(json.loads(Path("new/history.json").read_text())["repairs"]) == 3


def test_a_revision_keeps_its_own_guarantees(cache, capsys):
    """The branch has moved on to a model that was never repaired."""
    cache("0", "b" * 40, "main")
    cache("2", "a" * 40, "v2")
    pinned = "acme/filter", "--revision", "v2", "--evidence", "2.evidence"
    status, _, said = command(capsys, "repair", *pinned, "--repair", "next.jsonl", "--out", "new")
    assert (status, verify("new")["rows"]) == (0, 7), said
    assert command(capsys, "revert", *pinned, "--out", "back")[0] == 0
    assert (verify("back")["problems"], verify("back")["rows"]) == ([], 5)

    live = AutoModelForSequenceClassification.from_pretrained("acme/filter", revision="v2")
    with pytest.raises(imkern.ImkernError, match="drop_guards"):
        imkern.repair(live, TOKENIZER, "next.jsonl")
    texts = [{"text": row["text"]} for row in reviews(20)]
    quick = {"spelling": False, "training": False, "attack": 1, "certify": 0}
    imkern.harden(live, TOKENIZER, texts, evidence="2.evidence", **quick).save("hard")
    assert len(json.loads(Path("hard/history.json").read_text())["repairs"]) == 3
    result = imkern.repair(live, TOKENIZER, "next.jsonl", evidence="2.evidence")
    assert sum(row["role"] == "inherited" for row in result.rows) == 6


def test_eval_takes_a_revision_for_each_hub_name(cache, capsys):
    cache("0", "b" * 40, "main")
    cache("2", "a" * 40, "v2")
    repaired = json.loads(Path("2.evidence/certificate.json").read_text())["rows"]
    rows = [{"text": row["text"], "label": row["label_id"]} for row in repaired]
    data = write_rows(Path("certified.jsonl"), rows)
    words = "eval", "acme/filter", "0", "acme/filter", data, "--attack", "0", "--revision", "v2"
    assert "once for each" in command(capsys, *words)[2]
    record = json.loads(command(capsys, *words, "--revision", "main", "--json")[1])
    pinned, local, latest = record["groups"][0]["accuracy"]
    assert pinned == 1 > local == latest
    assert record["models"][0]["name"] == "acme/filter@v2"
