"""The repair benchmarks' problem: AdvGLUE's SST-2 errors, and remain rows from SST-2's train."""

import random

import torch

from imkern.on_transformers.live import LiveClassifier
from imkern.on_transformers.loading import load_classifier
from imkern.runtime.backends import find_device
from imkern.runtime.certificates.requirements import decisions_of, requirements_of
from imkern.runtime.data.columns import Columns
from imkern.runtime.data.rows import read_rows
from imkern.runtime.predict.decisions import gaps

MODEL = "distilbert/distilbert-base-uncased-finetuned-sst-2-english"
INNER = "distilbert.transformer.layer.4.ffn.lin1"
REMAIN = 800


class Rows:
    def __init__(self, data, model):
        self.classifier = LiveClassifier(*load_classifier(model, find_device(None)))
        self._train, self.dev, self._attacked = (
            read_rows(data / name, Columns(tasks=("sst2",)), most=10**5)
            for name in ("sst2/train.tsv", "sst2/dev.tsv", "advglue/dev_ann.json")
        )
        self.attacked = self.requirements(self._attacked, "repair", 1.0)
        self.wrong = self.gaps(self.attacked) <= 0

    def requirements(self, rows, role, margin=0.0):
        return requirements_of(rows, role, margin, self.classifier)

    def decisions(self, requirements):
        return [decision for _, decision in decisions_of(requirements, self.classifier)[0]]

    def gaps(self, requirements, model=None):
        runner = self.classifier.on(model or self.classifier.model)
        logits = torch.from_numpy(runner.decide(self.decisions(requirements)))
        return gaps(logits, labels(requirements))

    def remain(self, count, seed):
        return self.requirements(random.Random(seed).sample(self._train, count), "remain", 0.3)

    def split(self, seed):
        """The errors made from half of the originals, and a mask of the other half's rows."""
        keys = [row.original or row.text for row in self._attacked]
        originals = sorted(set(keys))
        half = set(random.Random(seed).sample(originals, len(originals) // 2))
        held = torch.tensor([key not in half for key in keys])
        return [self.attacked[i] for i in (self.wrong & ~held).nonzero()[:, 0]], held


def labels(requirements):
    return torch.tensor([requirement.label for requirement in requirements])
