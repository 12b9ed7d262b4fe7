"""`imkern.harden`, and a hardening in a folder, which can resume."""

import os
from collections.abc import Iterable, Mapping
from pathlib import Path
from typing import Any

import torch
from transformers import PreTrainedModel, PreTrainedTokenizerBase

from imkern.on_transformers.copies import uncompiled
from imkern.on_transformers.live import LiveClassifier
from imkern.runtime.certificates.cover import kinds_of
from imkern.runtime.data.synonyms import Groups, read_words
from imkern.runtime.solvers.config import IMConfig
from imkern.runtime.storage.evidence import Place
from imkern.tools.evaluation.limits import FALSE_POSITIVES, ROWS
from imkern.tools.hardening import report
from imkern.tools.hardening.result import HardenResult, write_files
from imkern.tools.hardening.run import FORMAT, HardeningRun
from imkern.tools.hardening.settings import CERTIFIED, Hardening
from imkern.tools.training.machine import Machine
from imkern.tools.training.resuming import UNFINISHED, Resumable, finish_with_evidence
from imkern.tools.warp.history import history_of


@torch.inference_mode(False)
@torch.enable_grad()
def harden(
    model: PreTrainedModel,
    tokenizer: PreTrainedTokenizerBase,
    rows: object,
    *,
    holdout: object = None,
    must_hold: object = None,
    cover: str | Iterable[str] = ("typos",),
    synonyms: Groups | None = None,
    spelling: bool = True,
    training: bool = True,
    connections: IMConfig | None = None,
    max_cost: float | None = None,
    attack: int = ROWS,
    certify: int = CERTIFIED,
    seed: int = 0,
    max_length: int | None = None,
    label_map: Mapping[Any, Any] | None = None,
    evidence: Place = None,
    drop_guards: bool = False,
    bf16: bool = True,
    flag: str | None = None,
    false_positives: float = FALSE_POSITIVES,
    keep: str | os.PathLike[str] | Iterable[str] = (),
) -> HardenResult:
    """Make a model that is harder to fool by disguised text, and measure it by a fresh attack.

    `model` and `tokenizer` stay as they are: use the result's.

    Args:
        model: A trained classifier. A multi-label one, a reranker or a tagger gets spelling alone.
        tokenizer: Its tokenizer.
        rows: Texts like those that it will meet, as for `repair`. Labels only serve the report.
        holdout: Rows that the model has never seen, for the report. By default those that `imkern
            train` set aside, or else a fifth of `rows`, and at most 1,000. A filter needs
            one of the first two, for its threshold.
        must_hold: Labelled rows that a final repair makes right.
        cover: As in `repair`, for those rows.
        synonyms: Your own, as in `repair`. By default ours, and WordNet's if installed.
        spelling: Whether to try undoing typos and disguises.
        training: Whether to try training against changed words.
        connections: Also try that training with these IM connections.
        max_cost: The points of clean accuracy that the stages may cost: 1, or 3 without labels or
            with `flag`. The final repair takes it as `repair` does.
        attack: How many held-out rows to attack.
        certify: How many to try under every single typo.
        seed: For the rows that are held out, the training and the attack.
        max_length: In tokens. By default the model's.
        label_map: From labels in the rows to the model's.
        evidence: As in `repair`, for the final one.
        drop_guards: Likewise, and go on if that one fails or costs too much.
        bf16: Whether to train in bf16 where the CPU has it, if a check against fp32 passes.
        flag: The one label that must be caught, as in a spam filter. The model then gets a
            threshold for it, and reads a long text in windows.
        false_positives: The share of the other rows that this threshold may flag.
        keep: Words that spelling never changes, or a file of them. They are stored with the model.
    """
    settings = Hardening(
        spelling,
        training,
        connections,
        kinds_of(cover or ()),
        max_cost,
        attack=attack,
        certify=certify,
        seed=seed,
        flag=flag,
        false_positives=false_positives,
        keep=read_words(keep),
    )
    classifier = LiveClassifier(uncompiled(model), tokenizer, max_length, label_map)
    sources, machine = (rows, holdout, must_hold), Machine(classifier.model.device, tries_bf16=bf16)
    history = history_of(classifier.model, evidence, drop_guards)
    with torch.autocast(machine.device.type, enabled=False):
        return HardeningRun(
            classifier, sources, synonyms, settings, machine, history, drop_guards, None, label_map
        ).harden()


def harden_into(folder: Path, evidence: Path, run: HardeningRun, leader: bool) -> report.Record:
    """Start the run, resume it, or find it finished. Returns its report."""
    made: list[HardenResult] = []

    def do() -> report.Record:
        made.append(run.harden(evidence / UNFINISHED))
        return made[0].report

    work = Resumable(report.FILE, FORMAT, run.identity, run.base, leader)
    found = finish_with_evidence(folder, evidence, work, do, lambda *to: write_files(made[0], *to))
    return report.upgraded(found)
