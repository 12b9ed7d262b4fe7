"""One run: from a pretrained model and rows to a trained classifier."""

import hashlib
import json
import math
from collections.abc import Iterable, Mapping, Sequence
from dataclasses import replace
from pathlib import Path
from typing import Any

import torch
from transformers import AutoModelForSequenceClassification, PreTrainedConfig, PreTrainedModel

from imkern.errors import ImkernError
from imkern.on_transformers.folders import read_config
from imkern.on_transformers.live import LiveClassifier, cutting_at
from imkern.on_transformers.patch import apply, fuse
from imkern.on_transformers.pretrained import load_pretrained, loading
from imkern.on_transformers.spelling import load_tokenizer
from imkern.runtime.data.labels import Classes, class_names
from imkern.runtime.data.rows import Row
from imkern.runtime.data.set_aside import is_set_aside, record_share
from imkern.runtime.data.synonyms import Thesaurus
from imkern.runtime.folders.families import family_of
from imkern.runtime.folders.folder import CONFIG, Folder
from imkern.runtime.predict import flag
from imkern.runtime.predict.heads import Labels
from imkern.runtime.predict.saved import classes_of
from imkern.runtime.solvers.config import IMConfig
from imkern.runtime.storage import checksums
from imkern.runtime.storage.formats import stored
from imkern.tools.training.loop import Examples, Loop
from imkern.tools.training.machine import Machine
from imkern.tools.training.processes import Processes, launched
from imkern.tools.training.resuming import CHECKPOINT, Resumable, finish, resumed_length
from imkern.tools.training.schedule import subset
from imkern.tools.training.settings import Training, default_learning_rate
from imkern.tools.training.words import WordSearch

FORMAT = 2  # format 1 has no checksums, of the base model or of the files
RECORD = "training.json"
_MAX_CLASSES = 10_000


def digest(rows: Iterable[Row], classes: Classes) -> str:
    """A checksum of the rows and their classes, whatever file format they came in."""
    total = hashlib.sha256(json.dumps(classes.names).encode())
    for row in rows:
        label = row.label and classes.index(row.label, row.where)
        total.update(json.dumps([row.text, label]).encode())
    return total.hexdigest()


def base_checksum(folder: Folder) -> str:
    """A checksum of the model's weights, config and tokenizer, which may change under one name."""
    vocabulary = load_tokenizer(folder).get_vocab()
    paths = [folder.file(CONFIG), folder.file("tokenizer_config.json"), *folder.weight_files()]
    return checksums.of_json([vocabulary, *(path and checksums.of_file(path) for path in paths)])


def choose_classes(
    config: PreTrainedConfig, rows: Sequence[Row], label_map: Mapping[str, str] | None
) -> tuple[Classes, bool]:
    """The classes, and whether they are those of the model's own head, which is then kept."""
    labels = {row.label for row in rows if row.label}
    if any(name.endswith("ForSequenceClassification") for name in config.architectures or ()):
        own = classes_of(config, label_map)
        found = {own.find(label) for label in labels}
        if label_map or found == set(range(len(own.names))):
            return own, True
    renamed = label_map or {}
    names = class_names(
        label._replace(name=renamed.get(label.name, label.name)) for label in labels
    )
    if not 2 <= len(names) <= _MAX_CLASSES:
        raise ImkernError(
            f"The data has {len(names)} different labels, starting with {names[:3]}. A classifier "
            f"needs 2 to {_MAX_CLASSES:,}. Name the right column with --label-column."
        )
    return Classes(names, label_map), False


class TrainingRun:
    """The constructor checks the settings and loads the model. `train` does the work."""

    def __init__(
        self,
        folder: Folder,
        rows: Sequence[Row],
        settings: Training,
        machine: Machine,
        label_map: Mapping[str, str] | None = None,
        synonyms: Path | None = None,
        begun: Mapping[str, Any] | None = None,  # the identity of a run to resume
    ) -> None:
        config = read_config(folder)[0]
        classes, own_head = choose_classes(config, rows, label_map)
        share = settings.set_aside
        free = [row for row in rows if not is_set_aside(row.text, share)] if share else rows
        if not free:
            raise ImkernError("Every row is set aside. Give more rows, or --set-aside 0.")
        self._rows = [free[i] for i in subset(len(free), settings.rows, settings.seed)]
        labels = [classes.index(row.label, row.where) for row in self._rows if row.label]
        self.processes = launched(machine.device)
        torch.manual_seed(settings.seed)
        model = _load(folder, config, classes, own_head, settings.dropout)
        record_share(model.config, float(share))
        if connection := _connection(settings, model, begun or {}):
            apply(model, connection, machine.backend, recompute=machine.recompute)
        fuse(model, machine.backend)
        length = settings.max_length or resumed_length(begun or {})
        self.classifier = LiveClassifier(model, load_tokenizer(folder), length)
        self.classifier.head = Labels(classes)
        self._machine = machine
        texts, search, words = [row.text for row in self._rows], None, {}
        if settings.adversary == "words":
            thesaurus = Thesaurus(synonyms)
            search = WordSearch(texts, thesaurus, self.classifier, settings.seed, machine.backend)
            words = {"synonyms": thesaurus.name}
        encoded = self.classifier.encode(texts)
        tokens = [text.windows[0] for text in encoded]
        truncated = sum(text.truncated for text in encoded)
        self._examples = Examples(tokens, torch.tensor(labels), search=search)
        placed = replace(settings, connection=connection)
        self.settings = with_defaults(placed, self.classifier, self.processes)
        self.base = base_checksum(folder)
        self.identity = {
            "model": folder.name,
            "data": digest(rows, classes),
            **stored(self.settings),
            **words,
        }
        self.facts = {"labels": classes.names, "rows": len(self._rows), "truncated": truncated}
        self.facts |= {"set_aside": len(rows) - len(free)} if share else {}

    def train(self, checkpoint: Path | None = None) -> dict[str, Any]:
        """Raises `DivergedError` if the run blows up."""
        settings, machine, processes = self.settings, self._machine, self.processes
        loop = Loop(
            self.classifier, self._examples, settings, machine, processes, self.base, checkpoint
        )
        resumed = len((progress := loop.progress).losses)
        loop.run()
        last_epoch = progress.losses[-loop.schedule.steps_per_epoch :]
        return self.facts | {
            "steps": len(progress.losses),
            "resumed_at": resumed,
            "seconds": progress.seconds,
            "precision": "bf16" if loop.bf16 else "fp32",
            "loss": math.fsum(last_epoch) / len(last_epoch),
            "largest_gradient_norm": max(progress.gradient_norms),
        }


def train_into(folder: Path, run: TrainingRun) -> dict[str, Any]:
    """Start the run, resume it, or find it finished. Returns its results."""

    def save(draft: Path) -> None:
        run.classifier.model.save_pretrained(draft)
        cutting_at(run.classifier.tokenizer, run.classifier.max_length).save_pretrained(draft)

    work = Resumable(RECORD, FORMAT, run.identity, run.base, run.processes.rank == 0)
    return finish(folder, work, lambda: run.train(folder / CHECKPOINT), save)


def _connection(
    settings: Training, model: PreTrainedModel, begun: Mapping[str, Any]
) -> IMConfig | None:
    """The IM settings, with layer numbers in place of a third.

    Earlier releases also connected a lowest layer that has no norm. A run that one of them began
    resumes with the layers that it had.
    """
    whole = settings.placed(depth := model.config.num_hidden_layers)
    if whole is None or stored(whole) == begun.get("connection"):
        return whole
    return settings.placed(depth, family_of(model).first_normed)


def with_defaults(settings: Training, classifier: LiveClassifier, processes: Processes) -> Training:
    """The settings, with the defaults that depend on the model or the machine filled in."""
    width = classifier.model.config.hidden_size
    return replace(
        settings,
        learning_rate=settings.learning_rate or default_learning_rate(width),
        micro_batches=_micro_batches(settings, processes.count, processes.device),
        max_length=classifier.max_length,
    )


def _micro_batches(settings: Training, processes: int, device: torch.device) -> int:
    """The default on a CPU is two, so that one process and two draw the same dropout."""
    usual = max(processes, min(2 if device.type == "cpu" else 1, settings.batch_size))
    parts = settings.micro_batches or usual
    if parts % processes or parts > settings.batch_size:
        raise ImkernError(
            f"{parts} micro-batches cannot share batches of {settings.batch_size} among "
            f"{processes} processes. Give --micro-batches a multiple of {processes} that is no "
            "larger than --batch-size."
        )
    return parts


def _load(
    folder: Folder,
    config: PreTrainedConfig,
    classes: Classes,
    own_head: bool,
    dropout: float | None,
) -> PreTrainedModel:
    config.id2label = dict(enumerate(classes.names))
    config.label2id = {name: i for i, name in enumerate(classes.names)}
    if not own_head or config.problem_type == "multi_label_classification":
        for key in "thresholds", flag.KEY:  # they belonged to the old head
            vars(config).pop(key, None)
    config.problem_type = "single_label_classification"
    auto = AutoModelForSequenceClassification
    with loading(folder, "a model that can classify texts"):
        model, _ = load_pretrained(
            auto, folder, config=config, dtype=torch.float32, ignore_mismatched_sizes=True
        )
    for module in model.modules():
        if isinstance(module, torch.nn.Dropout) and dropout is not None:
            module.p = dropout
    if not own_head:  # a head for other classes is loaded too, if its shape happens to fit
        last = [module for module in model.modules() if isinstance(module, torch.nn.Linear)][-1]
        torch.nn.init.normal_(last.weight, std=getattr(config, "initializer_range", 0.02))
        if last.bias is not None:
            torch.nn.init.zeros_(last.bias)
    return model
