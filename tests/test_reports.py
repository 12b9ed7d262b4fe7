"""One document, as a terminal and a page show it."""

import json
from pathlib import Path

import pytest

from imkern.tools.hardening import report as hardening
from imkern.tools.reports import html, markdown, terminal
from imkern.tools.reports.document import Document, Figure, Items, Section, Table
from imkern.tools.warp.reports import document as repair
from tests.warp.test_folder import Page

STORED = Path(__file__).with_name("stored")
HOSTILE = '<script>a</script>"><img src=x>&amp;|\x1b[2J\u202e\n'
SPELT_OUT = r'<script>a</script>"><img src=x>&amp;|\x1b[2J\u202e\n'


def page_of(document, folder):
    html.write(document, folder / "page.html")
    return Page((folder / "page.html").read_text("utf-8"))


def test_text_stays_text_in_every_part(tmp_path):
    figure = Figure(HOSTILE, lambda path: path.write_bytes(b"png"))
    blocks = [HOSTILE, Items([HOSTILE]), Table([HOSTILE], [[HOSTILE]]), figure]
    document = Document(HOSTILE, [Section(HOSTILE, blocks)])
    assert terminal.render(document).count(SPELT_OUT) == 6
    page = page_of(document, tmp_path)
    assert page.words.count(SPELT_OUT) == 7  # the title is there twice
    assert [found for tag, found in page.tags if tag in ("script", "img")] == [
        {"alt": SPELT_OUT, "src": "data:image/png;base64,cG5n"}
    ]
    assert markdown.render(document.sections).count(r"\<script\>a\</script\>") == 3


def test_the_terminal_leaves_detail_to_the_page_and_says_how_much(tmp_path):
    sections = [
        Section("", ["first"]),
        Section("Rows", [Table(["name", "n"], [["a", 1], ["hidden", 2], ["c", 30]], detail=[1])]),
        Section("Empty", ["", Items([]), Table(["name"], [])]),
        Section("Listed", [Items(["shown", "hidden", "hidden"], brief=1)]),
        Section("More", ["hidden"], detail=True),
    ]
    document = Document("Title", sections)
    assert terminal.render(document).split("\n\n") == [
        "Title\nfirst",
        "Rows:\nname  n\na     1\nc     30\nand 1 more",
        "Listed:\n  shown\n  and 2 more",
    ]
    words = page_of(document, tmp_path).words
    assert (words.count("hidden"), "Empty" in words) == (4, False)


@pytest.mark.parametrize("folder", ["format2/hardened", "format5/hardened.evidence"])
def test_a_stored_hardening_fits_on_a_screen_and_its_page_has_every_score(folder, tmp_path):
    report = json.loads((STORED / folder / "hardening.json").read_text())["results"]
    document = hardening.document(report := hardening.upgraded(report))
    assert len(terminal.render(document).splitlines()) <= 30
    words = page_of(document, tmp_path).words
    assert [line for line in report["scores"] if line not in words] == []


def test_a_score_that_fell_is_never_left_to_the_page():
    report = json.loads((STORED / "format5/hardened.evidence/hardening.json").read_text())[
        "results"
    ]
    assert "padded words" not in terminal.render(hardening.document(report))
    report["scores"]["padded words"]["change"] = [-0.3, -0.1]
    assert "padded words" in terminal.render(hardening.document(report))


@pytest.mark.parametrize(
    "folder", ["format1/repaired", "format2/covered", "format5/filter.evidence"]
)
def test_a_stored_repair_fits_on_a_screen(folder):
    report = json.loads((STORED / folder / "report.json").read_text())
    assert len(terminal.render(repair.document(report)).splitlines()) <= 30
