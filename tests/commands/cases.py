"""Tasks that a tiny model learns in seconds: whether a text says "good" or "bad", or is spam."""

import csv
import random
from functools import cache

import torch

from imkern.runtime.data import synonyms
from imkern.runtime.predict.flag import Flag
from imkern.runtime.predict.heads import Flagged
from imkern.runtime.predict.saved import classes_of
from imkern.runtime.text import english
from tests.support import WORDS, clone, sentences, tiny_classifier, tiny_tokenizer

HONEST, BAIT = WORDS[9:-2], WORDS[-2:]


def reviews(count, seed=0):
    words = {"negative": "bad", "positive": "good"}
    return [
        {"text": f"{text} {words[label]}", "label": label}
        for text, label in zip(sentences(count, seed, 5), [*words] * count, strict=False)
    ]


def replace_english(monkeypatch, chances):
    synonyms._built_in()  # which is cached, and so must be made from the real words
    monkeypatch.setattr(english, "chances", lambda: chances)
    monkeypatch.setattr(english, "pair_bonuses", dict)


def write_csv(path, rows, **dialect):
    with path.open("w", encoding="utf-8", newline="") as file:
        writer = csv.DictWriter(file, list(rows[0]), **dialect)
        writer.writeheader()
        writer.writerows(rows)
    return str(path)


def messages(count, seed=0):
    """One in four is spam, and holds the bait."""
    chooser, rows = random.Random(seed), []
    for number in range(count):
        words = chooser.choices(HONEST, k=chooser.randint(4, 8)) + BAIT * (number % 4 == 0)
        rows.append({"text": " ".join(words), "label": ("ham", "spam")[number % 4 == 0]})
    return rows


@cache
def _trained_on_messages():
    torch.manual_seed(0)
    model, rows = tiny_classifier(id2label={0: "ham", 1: "spam"}, layers=1), messages(256, 9)
    batch = tiny_tokenizer()([row["text"] for row in rows], padding=True, return_tensors="pt")
    optimizer = torch.optim.Adam(model.parameters(), 1e-2)
    for _ in range(40):
        model(**batch, labels=(torch.arange(256) % 4 == 0).long()).loss.backward()
        optimizer.step(), optimizer.zero_grad()
    return model


def spam_filter():
    return clone(_trained_on_messages())


def with_flag(model, threshold=0.5):
    head = Flagged(classes_of(model.config), Flag("spam", 12, (0.25, 0.5)), threshold)
    model.config.update(head.settings())
    return model
