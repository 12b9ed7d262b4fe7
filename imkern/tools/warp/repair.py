"""`imkern.repair`: build the problem, solve it, check it on the real model, and report."""

import sys
from collections.abc import Iterable
from dataclasses import asdict, replace
from datetime import UTC, datetime
from typing import NamedTuple

import torch
from torch.nn.modules import module as torch_module
from transformers import PreTrainedModel, PreTrainedTokenizerBase

from imkern.errors import ImkernError
from imkern.on_torch.kernels.ieee import ieee_products
from imkern.on_transformers.copies import left_out, shared_copy, uncompiled
from imkern.on_transformers.live import LiveClassifier, live_head
from imkern.runtime import backends, display
from imkern.runtime.certificates import served
from imkern.runtime.certificates.certificate import dtype_name, make_certificate
from imkern.runtime.certificates.cover import cover_rows, rule_of
from imkern.runtime.certificates.fingerprint import fingerprints
from imkern.runtime.data.columns import Columns
from imkern.runtime.data.synonyms import Groups
from imkern.runtime.engine import ALL_PRECISIONS, GPU_PRECISIONS, PRECISIONS
from imkern.runtime.reading import LabelMap
from imkern.runtime.storage.evidence import Place
from imkern.runtime.text.edits import Rule
from imkern.tools.warp import groups
from imkern.tools.warp.choice import in_best_layer
from imkern.tools.warp.forgotten import Forgotten
from imkern.tools.warp.history import History, history_of
from imkern.tools.warp.options import AUTO, Options, read_requirements, read_role
from imkern.tools.warp.outcome import Outcome, solve
from imkern.tools.warp.patch import forgetting, leading_to, make_patch, write_patch
from imkern.tools.warp.problem import Problem
from imkern.tools.warp.progress import Progress
from imkern.tools.warp.reports import findings, layers, record
from imkern.tools.warp.result import RepairResult
from imkern.tools.warp.solve.ranking import rank_layers


class Sources(NamedTuple):
    """A repair's rows, as `repair` takes them."""

    repair: object
    remain: object
    holdout: object
    forgotten: Forgotten | None = None
    columns: Columns | None = None


def repair(
    model: PreTrainedModel,
    tokenizer: PreTrainedTokenizerBase,
    repair: object = None,
    remain: object = None,
    *,
    layer: str | None = None,
    margin: float = 1.0,
    remain_margin: float | None = None,
    holdout: object = None,
    rank: int | None = None,
    metric: str = "whitened",
    preprocess: str = "auto",
    allow_partial: bool = False,
    max_length: int | None = None,
    label_map: LabelMap = None,
    backend: str = "auto",
    cover: str | Iterable[str] = (),
    synonyms: Groups | None = None,
    precision: str | None = None,
    evidence: Place = None,
    drop_guards: bool = False,
    max_cost: float | None = None,
    forget: object = None,
) -> RepairResult:
    """Change one Linear so that the `repair` rows come out right and the `remain` rows stay so.

    The model changes only if every margin holds on it, or if `allow_partial` repaired some rows,
    and only within `max_cost`.
    Rows are dicts of text, label and maybe text_pair; or a Dataset, a DataFrame or a path. A
    multi-label row has a list of labels, a reranker's has query, positive and negative, and a
    tagger's has tokens and ner_tags.

    Args:
        model: A sequence classifier, reranker or tagger. It is judged as it would be saved, without
            any wrappers, hooks or compilation. An earlier repair's rows are guarded again,
            also if the weights or their dtype have changed since.
        tokenizer: Its tokenizer.
        repair: Rows whose label's logit must lead every other by `margin`. With none, an earlier
            repair's rows are certified again, as for another `precision`.
        remain: Rows that must lead by `remain_margin`, or by as much as they do now if that is
            less. One with no label keeps its present prediction.
        layer: A Linear's dotted name. By default the one before the classifier, or a tagger's
            classifier. "auto" takes the layer that holds the rows at the least cost to others.
        margin: See `repair`.
        remain_margin: See `remain`. By default it is 0.3, and each row also keeps most of its
            present lead, unless the rows cannot be repaired otherwise.
        holdout: Rows on which to measure side effects. By default they are estimated by a trial
            repair without a fifth of `remain`. False skips that.
        rank: Confine the change to this many of the weight's top left singular vectors.
        metric: "whitened" keeps the change small in its effect on rows like `remain`, and "plain"
            in the Frobenius norm.
        preprocess: When to raise the layer's sensitivity first: "always", "never", or for "auto"
            if the repair stalls without it.
        allow_partial: Leave out the rows that cannot be repaired or cost too much, and certify
            the rest.
        max_length: In tokens. By default an earlier repair's, or else the model's.
        label_map: From labels in the rows to the model's, as in {"negative": "LABEL_0"}.
        backend: As in `apply`.
        cover: "typos", "synonyms" or both. Every text that is one such change away from a row to
            repair gets the margin too.
        synonyms: Your own: a file with a group on each line, or lists of words.
        precision: As in `optimize`. The margins also hold in that frozen encoder. They always hold
            in the one that the commands use by default.
        evidence: The folder with an earlier repair's rows, if it is not beside the model's.
        drop_guards: Go on without those rows if they are not at hand, or the model has changed.
        max_cost: The points of accuracy that any class may lose on those side effects: by default
            1, or 3 if they have no labels, and always two rows.
        forget: Rows to take out of the certificate and of the earlier repairs' records.
    """
    options = Options(
        layer,
        margin,
        remain_margin,
        rank,
        metric,
        preprocess,
        allow_partial,
        backend,
        precision,
        max_cost,
    )
    rule, columns = rule_of(cover or (), synonyms), live_head(uncompiled(model)).reading(None)
    if rule and isinstance(repair, list | tuple | None) and not repair:
        raise ImkernError("cover is for the rows to repair, and there are none. Leave it out.")
    if any(weight.is_meta for weight in model.parameters()):
        raise ImkernError(
            "Some of this model's weights are offloaded, or on the meta device. A repair needs "
            "them all in memory: load the model without offloading."
        )
    forgotten = None if forget is None else Forgotten(forget, columns)
    history = history_of(uncompiled(model), evidence, drop_guards)
    if extras := left_out(model):
        history.notices.append(
            "The guarantees are for the model as it is saved. This object also has "
            f"{display.some(extras)}. That was left out, and may change its outputs."
        )
    if history.certificate and max_length is None:
        max_length = history.certificate["max_length"]
    classifier = LiveClassifier(uncompiled(model), tokenizer, max_length, label_map)
    return run(classifier, Sources(repair, remain, holdout, forgotten), options, history, rule)


@torch.inference_mode(False)
@torch.no_grad()
@ieee_products()
def run(
    target: LiveClassifier, sources: Sources, options: Options, history: History, rule: Rule | None
) -> RepairResult:
    """The model of `target` changes in the last step. All else works on copies of it."""
    model, (repair, remain, holdout, forgotten, columns) = target.model, sources
    # The model is saved in its own dtype, so the caller's autocast must not apply.
    with torch.autocast(model.device.type, enabled=False), Progress() as progress:
        earlier = history.certificate
        patches = history.patches and leading_to(fingerprints(model)[0], history.patches)
        patches = [forgetting(patch, forgotten) for patch in patches]
        if earlier and forgotten is not None:
            earlier = forgotten.from_certificate(earlier)
        encoder = replace(target.encoder, certified=True)
        classifier = target.on(shared_copy(model)).changed(encoder=encoder)
        given = read_requirements(classifier, repair, remain, options, columns, earlier)
        unseen = []
        if holdout is not None and holdout is not False:
            unseen = read_role(classifier, holdout, "holdout", 0, columns)
        if forgotten is not None:
            if both := [row for row in given if row.role == "repair" and row.text in forgotten]:
                raise ImkernError(f"{both[0].where} is both to be repaired and to be forgotten.")
            given = [row for row in given if row.text not in forgotten]
            unseen = [row for row in unseen if row.text not in forgotten]
        if rule and repair is not None:
            count = cover_rows([row for row in given if row.role == "repair"], rule)
            print(f"Variants to cover: {count:,}.", file=sys.stderr)
        if not given:
            raise ImkernError("Every guarded row has been forgotten, so none is left to certify.")
        served_in = _precisions(classifier, options, history)
        measured = None if holdout is None else unseen

        def solved_in(layer: str | None) -> Outcome:
            own = replace(options, layer=layer)
            return solve(Problem(classifier, given, own, served_in, measured, progress), patches)

        scores = None
        if options.layer == AUTO:
            progress.stage("rank")
            scores = rank_layers(classifier, given, options)
        if scores:
            outcome, choice = in_best_layer(scores, solved_in)
        else:
            outcome, choice = solved_in(options.layer), None
        progress.stage("certify")
        problem, search, rows = outcome.status.problem, outcome.status.search, outcome.status.rows()
        precisions = outcome.status.checked.arithmetic
        written = outcome.name in ("repaired", "partial")
        patch = make_patch(model, problem.edit.weights) if written else None

    report = {
        "format": record.FORMAT,
        "status": outcome.name,
        "model": model.name_or_path,
        "head": classifier.head.kind,
        "unit": classifier.head.unit,
        "date": datetime.now(UTC).strftime("%Y-%m-%d"),
        "fingerprint": patch and patch.repaired_fingerprint,
        "dtype": dtype_name(model),
        "precisions": precisions,
        "max_length": classifier.max_length,
        "options": asdict(replace(options, layer=problem.layer))
        | {"remain_margin": options.least_remain_gap, "cover": list(rule.kinds if rule else ())},
        "layer_choice": choice,
        "kept_share": groups.KEPT_SHARE if options.remain_margin is None else None,
        "relaxed": search.relaxed,
        "cushion": problem.cushion,
        "rounds": search.rounds,
        "descent_steps": search.descent_steps,
        "rerun": outcome.status.checked.rerun,
        "preprocessing": search.preprocessing,
        "truncated": problem.truncated,
        "radius_around": problem.structure.head and problem.structure.head.entry,
        "notices": (findings.shrunk_radii(rows) if patch else [])
        + [
            f"The earlier guarantees for {name} have lapsed, since this back end has no {name}."
            for name in (earlier or {}).get("precisions", ())
            if name not in served_in
        ]
        + [f"{layers.NOTHING_SHORT} The default was taken."] * (scores == [])
        + history.notices
        + _notices(problem),
        "side_effects": outcome.effects,
        "cost": outcome.cost,
        "seconds": progress.seconds,
        "rows": rows,
    }
    if patch:
        fingerprint = patch.repaired_fingerprint
        certificate = make_certificate(classifier, fingerprint, problem.cushion, precisions, rows)
        patch = replace(patch, _certificate=certificate, _report=report, _forgotten=forgotten)
        write_patch(patch, model)
    success = outcome.name == "repaired"
    return RepairResult(success, rows, patch, report, classifier.on(model), patches)


def _precisions(classifier: LiveClassifier, options: Options, history: History) -> list[str]:
    """Those in which the margins must hold too. An earlier repair's stay, if they can run here."""
    on_cpu = backends.resolve(options.backend, classifier.device) == "cpu"
    earlier = {*(history.certificate or {}).get("precisions", ())}
    asked = {options.precision, *earlier.intersection(PRECISIONS if on_cpu else GPU_PRECISIONS)}
    if not served.cushion_covers_fp32(classifier) and served.is_fusable(classifier):
        asked.add(served.default_precision(classifier, options.backend))
    return [name for name in ALL_PRECISIONS if name in asked]


def _notices(problem: Problem) -> list[str]:
    found = groups.notices(problem.groups, problem.classifier.head)
    if torch_module._global_forward_hooks or torch_module._global_forward_pre_hooks:
        found.append(
            "Global forward hooks were in force. If they change any output, the guarantees do not "
            "hold for the saved model: run `imkern verify` on it."
        )
    if problem.targets.repair.all():
        found.append("There are no remain rows, so nothing holds other predictions in place.")
    if problem.layer in problem.structure.shared_input:
        found.append(
            f"{problem.layer} also takes inputs that a batch's rows share, so its Jacobians were "
            "taken a row at a time, which is slower."
        )
    return found
