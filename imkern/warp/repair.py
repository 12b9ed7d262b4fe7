"""`imkern.repair`: solve a job, check it on the real model, and account for it."""

import time
from collections.abc import Mapping
from dataclasses import asdict, replace
from typing import Any

import torch
from torch.nn.modules import module as torch_module
from tqdm import tqdm
from transformers import PreTrainedModel

from imkern import text
from imkern.data.columns import Columns
from imkern.data.rows import read_rows
from imkern.models.classifier import Classifier, check_head
from imkern.models.copies import left_out, shared_copy, uncompiled
from imkern.warp import requirements
from imkern.warp.certify.certificate import dtype_name, make_certificate
from imkern.warp.certify.side_effects import side_effects
from imkern.warp.certify.status import rows_of, status_of
from imkern.warp.history import earlier_certificate
from imkern.warp.job import MAX_ROWS, Job, Options, read_requirements
from imkern.warp.patch import make_patch, write_patch, write_weights
from imkern.warp.result import FORMAT, RepairResult
from imkern.warp.solve.search import search


def repair(
    model: PreTrainedModel,
    tokenizer: Any,
    repair: Any,
    remain: Any = None,
    *,
    layer: str | None = None,
    margin: float = 1.0,
    remain_margin: float = 0.3,
    holdout: Any = None,
    rank: int | None = None,
    metric: str = "whitened",
    preprocess: str = "auto",
    allow_partial: bool = False,
    max_length: int | None = None,
    label_map: Mapping[Any, Any] | None = None,
    backend: str = "auto",
) -> RepairResult:
    """Change one Linear so that the `repair` rows come out right and the `remain` rows stay so.

    The model changes only if every margin holds on it, or if `allow_partial` repaired some rows.
    Rows are dicts of text, label and maybe text_pair; or a Dataset, a DataFrame or a path.

    Args:
        model: A sequence classifier. It is judged as it would be saved, without any wrappers,
            hooks or compilation. An earlier repair's rows are guarded again.
        tokenizer: Its tokenizer.
        repair: Rows whose label's logit must lead every other by `margin`.
        remain: Rows that must lead by `remain_margin`, or by as much as they do now if that is
            less. One with no label keeps its present prediction.
        layer: A Linear's dotted name. By default, the one before the classifier.
        margin: See `repair`.
        remain_margin: See `remain`.
        holdout: Rows on which to measure side effects. By default they are estimated by a trial
            repair without a fifth of `remain`. False skips that.
        rank: Confine the change to this many of the weight's top left singular vectors.
        metric: "whitened" keeps the change small in its effect on rows like `remain`, and "plain"
            in the Frobenius norm.
        preprocess: When to raise the layer's sensitivity first: "always", "never", or for "auto"
            if the repair stalls without it.
        allow_partial: Leave out the rows that cannot be repaired, and certify the rest.
        max_length: In tokens. By default an earlier repair's, or else the model's.
        label_map: From labels in the rows to the model's, as in {"negative": "LABEL_0"}.
        backend: As in `apply`.
    """
    options = Options(
        layer, margin, remain_margin, rank, metric, preprocess, allow_partial, backend
    )
    return run(model, tokenizer, repair, remain, holdout, options, max_length, label_map)


@torch.inference_mode(False)
@torch.no_grad()
def run(
    model: PreTrainedModel,
    tokenizer: Any,
    repair: Any,
    remain: Any,
    holdout: Any,
    options: Options,
    max_length: int | None = None,
    label_map: Mapping[Any, Any] | None = None,
    columns: Columns | None = None,
) -> RepairResult:
    check_head(uncompiled(model))
    if any(weight.is_meta for weight in model.parameters()):
        raise ValueError(
            "Some of this model's weights are offloaded, or on the meta device. A repair needs "
            "them all in memory: load the model without offloading."
        )
    clock, unsaved, model = _Clock(), _unsaved(model), uncompiled(model)
    earlier, notices = earlier_certificate(model)
    if earlier and max_length is None:
        max_length = earlier["max_length"]
    classifier = Classifier(shared_copy(model), tokenizer, max_length, label_map)
    given = read_requirements(classifier, repair, remain, options, columns, earlier)
    unseen = []
    if holdout is not None and holdout is not False:
        rows = read_rows(holdout, columns, most=MAX_ROWS, name="holdout")
        unseen = requirements.requirements_of(rows, "holdout", 0, classifier)
    # What is saved is the model in its own dtype, whatever the caller's autocast.
    with torch.autocast(model.device.type, enabled=False), tqdm(unit="row", leave=False) as bar:

        def stage(name: str, total: int) -> None:
            clock.start(name)
            bar.set_description(name.capitalize(), refresh=False)
            bar.reset(total)

        def left_unmet(unmet: int) -> None:
            bar.update(bar.total - unmet - bar.n)

        job = Job(classifier, given, options)
        stage("read", len(job.tokens))
        job.start(bar.update)
        effects = None
        if holdout is None and job.held_back.any():
            stage("estimate", len(job.tokens))
            effects = _estimate(job, left_unmet)
        stage("solve", len(job.tokens))
        found = search(job, job.problem, left_unmet)

        stage("check", len(job.tokens))
        repaired = classifier.on(shared_copy(model, job.submodel.weights))
        write_weights(repaired.model, job.submodel.weights)
        logits = repaired.logits(job.tokens, bar.update)
        if unseen:
            stage("holdout", 2 * len(unseen))
            effects = _measure(job, repaired, unseen, bar.update)

    clock.start("certify")
    rows_report = rows_of(job, found, repaired, logits)
    status = status_of(job, found, logits)
    patch = None
    if status != "failed":
        patch = make_patch(model, job.submodel.weights)
        certificate = make_certificate(
            classifier, patch.repaired_fingerprint, job.cushion, rows_report
        )
        patch = replace(patch, _certificate=certificate)
    notices += unsaved + requirements.notices(job.groups, classifier.classes.names) + _warnings(job)
    report = {
        "format": FORMAT,
        "status": status,
        "model": model.name_or_path,
        "dtype": dtype_name(model),
        "max_length": classifier.max_length,
        "options": asdict(options) | {"layer": job.layer},
        "cushion": job.cushion,
        "rounds": found.rounds,
        "preprocessing": found.preprocessing,
        "truncated": job.truncated,
        "radius_around": job.structure.head and job.structure.head.entry,
        "notices": notices,
        "side_effects": effects,
        "seconds": clock.stop(),
        "rows": rows_report,
    }
    result = RepairResult(status == "repaired", rows_report, patch, report, classifier.on(model))
    if patch:
        write_patch(patch, model)
    return result


class _Clock:
    def __init__(self) -> None:
        self._starts = [("prepare", time.perf_counter())]

    def start(self, name: str) -> None:
        self._starts.append((name, time.perf_counter()))

    def stop(self) -> dict[str, float]:
        ends = [when for _, when in self._starts[1:]] + [time.perf_counter()]
        return {name: end - start for (name, start), end in zip(self._starts, ends, strict=True)}


def _unsaved(model: PreTrainedModel) -> list[str]:
    found = []
    if extras := left_out(model):
        found.append(
            "The guarantees are for the model as it is saved. This object also has "
            f"{text.some(extras)}. That was left out, and may change its outputs."
        )
    if torch_module._global_forward_hooks or torch_module._global_forward_pre_hooks:
        found.append(
            "Global forward hooks were in force. If they change any output, the guarantees do not "
            "hold for the saved model: run `imkern verify` on it."
        )
    return found


def _warnings(job: Job) -> list[str]:
    found = []
    if job.problem.repair.all():
        found.append("There are no remain rows, so nothing holds other predictions in place.")
    if job.layer in job.structure.mixing:
        found.append(
            f"{job.layer} also takes inputs that a batch's rows share, so its Jacobians were taken "
            "a row at a time, which is slower."
        )
    return found


def _estimate(job: Job, report: Any) -> dict[str, Any] | None:
    if not search(job, job.problem.only(~job.held_back), report).solved:
        return None
    held = job.problem.only(job.held_back)
    rows = [job.groups[i][0] for i in held.rows.tolist()]
    logits = job.logits[held.rows], job.submodel.logits(held.rows)
    effects = side_effects(rows, held.labels, *logits, job.classifier.classes.names)
    return {"source": "remain", "left_out": 0} | effects


def _measure(
    job: Job, repaired: Classifier, rows: list[requirements.Requirement], advance: Any
) -> dict[str, Any]:
    """Rows that are guarded too were seen, and are left out."""
    tokens, truncated = repaired.encode([row.text for row in rows])
    job.truncated += sum(truncated)
    seen = set(job.tokens)
    new = [i for i, one in enumerate(tokens) if one not in seen]
    found = {"source": "holdout", "left_out": len(rows) - len(new), "rows": 0}
    if not new:
        return found
    models = job.classifier, repaired
    before, after = (model.logits([tokens[i] for i in new], advance) for model in models)
    labels = torch.tensor([rows[i].label for i in new])
    return found | side_effects(
        [rows[i] for i in new], labels, before, after, repaired.classes.names
    )
