"""The manual's examples run, on small models and data that stand under the names that they use."""

import json
import os
import re
import shlex
import shutil
import subprocess
import sys
from contextlib import ExitStack, contextmanager

import pytest
import torch

import imkern
from imkern import cli
from imkern.runtime.compiled.processor import own_target
from tests.commands.cases import messages, reviews, write_csv
from tests.judging import ROOT
from tests.support import batch_of, save, sentences, tiny_classifier, tiny_model, tiny_tokenizer

PAGES = [ROOT / "README.md", ROOT / "CHANGELOG.md", *sorted((ROOT / "docs").glob("*.md"))]
# Options that go after an example's own. Each case is timed once, and the kernels are built for
# this machine alone, since nvcc takes minutes. tests/test_build.py builds for a GPU.
QUICKER = {"bench": ["--seconds", "0"], "build": ["--arch", own_target()]}
# These lines set a machine up, or run the test suite or the scripts in benches.
NOT_IMKERN = (
    "pip ",
    "export ",
    "./run test",
    "pytest ",
    "python -m benches",
    "python benches",
)
USUAL_ADDRESS = "127.0.0.1:8080"


def save_embedder(folder):
    """In the layout of sentence-transformers."""
    save(tiny_model(dtype=torch.float32), folder)
    paths = {"Transformer": "", "Pooling": "1_Pooling", "Normalize": "2_Normalize"}
    modules = [
        {"idx": i, "name": str(i), "path": path, "type": f"sentence_transformers.models.{kind}"}
        for i, (kind, path) in enumerate(paths.items())
    ]
    pooling = {"word_embedding_dimension": 24, "pooling_mode_mean_tokens": True}
    (folder / "modules.json").write_text(json.dumps(modules))
    (folder / "1_Pooling").mkdir()
    (folder / "1_Pooling" / "config.json").write_text(json.dumps(pooling))


def save_glue(folder):
    for name in "sst2", "advglue":
        (folder / name).mkdir(parents=True)
    for seed, name in enumerate(("train", "dev")):
        write_csv(folder / "sst2" / f"{name}.tsv", reviews(4, seed), delimiter="\t")
    attacked = {"sst2": [{"sentence": "a fine film", "label": 1, "method": "T3"}]}
    (folder / "advglue" / "dev_ann.json").write_text(json.dumps(attacked))


def scene(folder):
    """Writes the files that examples read, and returns the variables that they assume."""
    model, texts = tiny_classifier(), sentences(18)
    model.config.id2label = {0: "bad", 1: "good"}
    save(model, folder / "google-bert" / "bert-base-uncased")
    save(
        imkern.apply(model, imkern.IMConfig(solver="polyak", layers=[0], steps=1)),
        folder / "my-model",
    )
    save_embedder(folder / "sentence-transformers" / "all-MiniLM-L6-v2")
    save_glue(folder / "glue")
    for name, part in {"reviews": texts[:12], "test": texts[12:16], "mistakes": texts[16:]}.items():
        lines = [f"{text},{('bad', 'good')[i % 2]}\n" for i, text in enumerate(part)]
        (folder / f"{name}.csv").write_text("".join(["text,label\n", *lines]))
    for seed, name in enumerate(("messages", "new-messages")):
        write_csv(folder / f"{name}.csv", messages(120 - 100 * seed, seed))
    batch, module = batch_of(4, 2), torch.nn.Linear(5, 5)
    given = {"x": torch.randn(2, 4, 5), "mask": batch["attention_mask"], "module": module}
    given |= {"model": model, "tokenizer": tiny_tokenizer(), "batch": batch}
    return given | {"imkern": imkern, "torch": torch, "device": "cpu"}


def blocks(page):
    return re.findall(r"^```(\w+)\n(.*?)^```", page.read_text(), re.M | re.S)


def examples(page):
    """A block of Python as text, and a command as its words."""
    for language, code in blocks(page):
        if language == "python":
            yield code
        elif language == "sh":
            lines = (line for line in code.splitlines() if not line.startswith(NOT_IMKERN))
            yield from filter(None, (shlex.split(line, comments=True) for line in lines))


@contextmanager
def serving(words):
    """Yields the address of a server in a process of its own, on a port that was free."""
    command = sys.executable, "-m", "imkern", *words, "--port", "0"
    variables = os.environ | {"PYTHONPATH": str(ROOT)}
    with subprocess.Popen(command, env=variables, stdout=subprocess.PIPE, text=True) as server:
        try:
            said = server.stdout.readline()
            assert said.startswith("Serving "), words
            yield said.rpartition("http://")[2].strip()
            server.terminate()
            assert server.wait(timeout=60) == 0
        finally:
            server.kill()


def curl(words, address):
    """Sends the request to our own server, wherever that is listening."""
    if not shutil.which("curl"):
        pytest.skip("needs curl")
    assert address
    assert any(USUAL_ADDRESS in word for word in words)
    words = [word.replace(USUAL_ADDRESS, address) for word in words]
    options = "--silent", "--show-error", "--fail", "--noproxy", "*"
    assert json.loads(subprocess.check_output(["curl", *words, *options], timeout=60))


@pytest.mark.parametrize("page", [p for p in PAGES if any(examples(p))], ids=lambda p: p.stem)
def test_the_examples_run(page, tmp_path, monkeypatch):
    monkeypatch.chdir(tmp_path)
    variables, address = scene(tmp_path), None
    (tmp_path / "grid.toml").write_text(dict(blocks(page)).get("toml", ""))
    with ExitStack() as servers:
        for example in examples(page):
            match example:
                case str():
                    exec(example, variables)
                case ["curl", *words]:
                    curl(words, address)
                case ["imkern", "serve", *_]:
                    address = servers.enter_context(serving(example[1:]))
                case ["imkern" | "./run", name, *words]:
                    assert cli.main([name, *words, *QUICKER.get(name, ())]) == 0, example
                case _:
                    pytest.fail(f"{example} is neither run nor listed in NOT_IMKERN.")


@pytest.mark.parametrize("page", PAGES, ids=lambda page: page.stem)
def test_every_link_leads_somewhere(page):
    for file, anchor in re.findall(r"\]\(([^)#]*)#?([^)]*)\)", page.read_text()):
        target = page.parent / file if file else page
        assert target.exists()
        if anchor:
            titles = re.findall(r"^#+ (.*)", target.read_text().lower(), re.M)
            assert anchor in [re.sub(r"[^\w -]", "", t).replace(" ", "-") for t in titles]
