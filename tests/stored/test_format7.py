"""Spelling of format 5 in a filter that scores a text as it was written. Never regenerate it.

`answers.json` also has what the last release of format 4 read, with the same words.
"""

import json
from dataclasses import replace
from pathlib import Path

import numpy

import imkern

FORMAT_7 = Path(__file__).with_name("format7")
ANSWERS = json.loads((FORMAT_7 / "answers.json").read_text())
TEXTS = [answer["text"] * answer["times"] for answer in ANSWERS]


def test_each_format_reads_as_it_did():
    decoder = imkern.load(FORMAT_7 / "filter")._model.encoder.tokenizer.spelling
    assert decoder.record()["format"] == 5
    for version in 4, 5:
        read = [*map(replace(decoder, version=version).correct, TEXTS)]
        assert read == [answer[f"format {version}"] * answer["times"] for answer in ANSWERS]


def test_it_gives_its_answers():
    logits = imkern.load(FORMAT_7 / "filter").logits(TEXTS)
    numpy.testing.assert_allclose(logits, [answer["logits"] for answer in ANSWERS], atol=1e-3)
