"""Large repair problems on SST-2: many mistakes, every typo of some rows, and a narrow model."""

import random

import torch
import transformers

from imkern.on_transformers.live import LiveClassifier
from imkern.runtime.data.rows import read_rows
from imkern.runtime.predict.decisions import gaps


def sst2(data, split):
    rows = read_rows(data / "sst2" / f"{split}.tsv", most=10**5)
    return [{"text": row.text[0], "label": int(row.label.name)} for row in rows]


def different(rows, seed=0):
    """Shuffled, with each text once."""
    rows = list({" ".join(row["text"].split()): row for row in rows}.values())
    return random.Random(seed).sample(rows, len(rows))


def right(classifier, rows):
    logits = torch.from_numpy(classifier.text_logits([(row["text"],) for row in rows]))
    return gaps(logits, torch.tensor([row["label"] for row in rows])) > 0


def short_rows(dev):
    """30 rows of at most eight words, and the other rows."""
    chosen = [row for row in different(dev) if len(row["text"].split()) <= 8][:30]
    return chosen, [row for row in dev if row not in chosen]


def narrow_model(tokenizer, rows, epochs=2):
    """A BERT of two layers and width 256, trained from scratch."""
    torch.manual_seed(0)
    config = transformers.BertConfig(
        hidden_size=256, num_hidden_layers=2, num_attention_heads=4, intermediate_size=1024
    )
    classifier = LiveClassifier(transformers.BertForSequenceClassification(config), tokenizer)
    tokens = classifier.encoder.tokens([(row["text"],) for row in rows])
    labels = torch.tensor([row["label"] for row in rows])
    optimizer = torch.optim.AdamW(classifier.model.parameters(), 3e-4, fused=True)
    batches = list(classifier.batches(tokens, 0.5)) * epochs
    for batch in random.Random(0).sample(batches, len(batches)):
        logits = classifier.forward([tokens[i] for i in batch])
        torch.nn.functional.cross_entropy(logits, labels[batch]).backward()
        optimizer.step()
        optimizer.zero_grad()
    classifier.model.eval()
    return classifier


def mistakes_and_remain(classifier, rows, mistakes, remain):
    """The first rows that the model gets wrong, and the first that it gets right."""
    good = right(classifier, rows).tolist()
    found = [[row for row, ok in zip(rows, good, strict=True) if ok == kind] for kind in (0, 1)]
    assert len(found[0]) >= mistakes
    assert len(found[1]) >= remain
    return found[0][:mistakes], found[1][:remain]
