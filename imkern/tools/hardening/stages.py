"""The stages. Each returns a new classifier, and leaves the one that it was given unchanged."""

import copy
from collections.abc import Sequence
from dataclasses import replace
from pathlib import Path

import torch
from torch import Tensor

from imkern.on_transformers.live import LiveClassifier
from imkern.on_transformers.patch import apply, fuse_stock_layers
from imkern.on_transformers.spelling import with_spelling
from imkern.runtime.data.rows import Text
from imkern.runtime.predict.heads import Flagged
from imkern.runtime.progress import progress_bar
from imkern.runtime.solvers.config import IMConfig
from imkern.runtime.text.decoder import Decoder
from imkern.runtime.text.learning import learn
from imkern.tools.training.loop import Examples, Loop
from imkern.tools.training.machine import Machine
from imkern.tools.training.processes import Processes
from imkern.tools.training.run import with_defaults
from imkern.tools.training.settings import Training, default_learning_rate
from imkern.tools.training.words import WordSearch

_TEMPERATURE = 2.0
# The learning rate, relative to that for learning a new task. A part of a large change to the
# weights is as good as the whole of a small one, and so one training serves every `--max-cost`.
_RATE_FACTOR = 1.6


def spell(
    classifier: LiveClassifier, honest: Sequence[Text], keep: Sequence[str] = ()
) -> LiveClassifier:
    """The words that an earlier spelling kept carry over. Those that it knew may be private."""
    tokenizer, earlier = classifier.tokenizer, classifier.encoder.tokenizer.spelling
    added = (token.strip("<>[]/|") for token in tokenizer.get_added_vocab())
    known = [*classifier.encoder.tokenizer.whole_words(), *added]
    kept = earlier.keep if isinstance(earlier, Decoder) else ()
    return classifier.with_tokenizer(with_spelling(tokenizer, learn(honest, known, [*keep, *kept])))


def soft_targets(frozen: LiveClassifier, texts: Sequence[Text]) -> Tensor:
    """[texts, classes]: the probabilities that training matches."""
    with progress_bar("Reading", len(texts)) as bar:
        logits = torch.from_numpy(frozen.text_logits(texts, bar.update))
    return (logits / _TEMPERATURE).softmax(1).float()


def train(
    classifier: LiveClassifier,
    search: WordSearch,
    rows: Sequence[Text],
    targets: Tensor,
    settings: Training,
    connections: IMConfig | None,
    machine: Machine,
    processes: Processes,
    base: str,
    checkpoint: Path | None,
) -> LiveClassifier:
    """Trains a copy with fp32 weights, without dropout, since the targets were computed without it.

    The word embeddings are frozen. They then stay in line with those of the words that no row has,
    and do not show which words the rows have.
    """
    model = copy.deepcopy(classifier.model).float().requires_grad_()
    student = classifier.alone().on(model)
    table = model.get_input_embeddings().requires_grad_(False)
    if connections:
        apply(model, connections, machine.backend, recompute=machine.recompute)
    if isinstance(student.head, Flagged):
        tokens = classifier.alone().frozen(None, machine.backend).deciding(rows)[0]
    else:
        tokens = student.encoder.tokens(rows)
    examples = Examples(tokens, targets, _TEMPERATURE, search)
    rate = settings.learning_rate or _RATE_FACTOR * default_learning_rate(model.config.hidden_size)
    settings = replace(settings, learning_rate=rate, micro_batches=processes.count)
    settings = with_defaults(settings, student, processes)
    devices = [processes.device] if processes.device.type == "cuda" else []
    with fuse_stock_layers(model, machine.backend), torch.random.fork_rng(devices):
        loop = Loop(student, examples, settings, machine, processes, base, checkpoint)
        loop.run(dropout=False)
    loop.keep_weights()
    table.requires_grad_()
    return classifier.on(model.to(classifier.model.dtype))


def interpolated(start: LiveClassifier, end: LiveClassifier, share: float) -> LiveClassifier:
    """The model that is `share` of the way from the weights of `start` to those of `end`."""
    model, before = copy.deepcopy(end.model), dict(start.model.named_parameters())
    with torch.no_grad():
        for name, weight in model.named_parameters():
            weight.lerp_(before[name], 1 - share)
    return end.on(model)
