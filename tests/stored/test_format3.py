"""Files of the formats that came after those of format2. Never regenerate them."""

from pathlib import Path

from transformers import AutoTokenizer

import imkern.auto  # noqa: F401

FORMAT_2, FORMAT_3 = (Path(__file__).with_name(f"format{number}") for number in (2, 3))


def test_each_lexicon_keeps_its_rule_when_it_is_saved_again(tmp_path):
    for folder, undone in (FORMAT_2 / "covered", False), (FORMAT_3 / "spelt", True):
        AutoTokenizer.from_pretrained(folder).save_pretrained(tmp_path / folder.name)
        tokenizer = AutoTokenizer.from_pretrained(tmp_path / folder.name)
        assert tokenizer("the flim") == tokenizer("the film")
        assert (tokenizer("te film") == tokenizer("the film")) == undone
