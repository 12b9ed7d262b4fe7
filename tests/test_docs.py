"""The manual's examples run, on a small model that stands under each name that they use."""

import re
import shlex
from contextlib import chdir

import pytest
import torch

import imkern
from imkern import cli
from tests.judging import ROOT
from tests.support import batch_of, save, sentences, tiny_classifier, tiny_tokenizer

PAGES = [ROOT / "README.md", ROOT / "CHANGELOG.md", *sorted((ROOT / "docs").glob("*.md"))]
# They take minutes or never end, and have tests of their own.
PARSED_ONLY = ("bench", "build", "export", "serve", "study")


def scene(folder):
    """Writes the files that examples read, and returns the variables that they assume."""
    model, texts = tiny_classifier(), sentences(18)
    model.config.id2label = {0: "bad", 1: "good"}
    save(model, folder / "google-bert" / "bert-base-uncased")
    save(
        imkern.apply(model, imkern.IMConfig(solver="polyak", layers=[0], steps=1)),
        folder / "my-model",
    )
    for name, part in {"reviews": texts[:12], "test": texts[12:16], "mistakes": texts[16:]}.items():
        lines = [f"{text},{('bad', 'good')[i % 2]}\n" for i, text in enumerate(part)]
        (folder / f"{name}.csv").write_text("".join(["text,label\n", *lines]))
    batch, module = batch_of(4, 2), torch.nn.Linear(5, 5)
    given = {"x": torch.randn(2, 4, 5), "mask": batch["attention_mask"], "module": module}
    given |= {"model": model, "tokenizer": tiny_tokenizer(), "batch": batch}
    return given | {"imkern": imkern, "torch": torch, "device": "cpu"}


def examples(page):
    for language, code in re.findall(r"^```(\w+)\n(.*?)^```", page.read_text(), re.M | re.S):
        if language == "python":
            yield code
        elif language == "sh":
            lines = [shlex.split(line, comments=True) for line in code.splitlines()]
            yield from (words[1:] for words in lines if words[:1] == ["imkern"])


@pytest.mark.parametrize("page", [p for p in PAGES if any(examples(p))], ids=lambda p: p.stem)
def test_the_examples_run(page, tmp_path, monkeypatch):
    variables = scene(tmp_path)
    for name in PARSED_ONLY:
        monkeypatch.setattr(getattr(cli, name), "run", lambda args: 0)
    with chdir(tmp_path):
        for example in examples(page):
            if isinstance(example, str):
                exec(example, variables)
            else:
                assert cli.main(example) == 0, example


@pytest.mark.parametrize("page", PAGES, ids=lambda page: page.stem)
def test_every_link_leads_somewhere(page):
    for file, anchor in re.findall(r"\]\(([^)#]*)#?([^)]*)\)", page.read_text()):
        target = page.parent / file if file else page
        assert target.exists()
        if anchor:
            titles = re.findall(r"^#+ (.*)", target.read_text().lower(), re.M)
            assert anchor in [re.sub(r"[^\w -]", "", t).replace(" ", "-") for t in titles]
