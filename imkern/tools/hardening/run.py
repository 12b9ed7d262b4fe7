"""One hardening: each stage is run, judged, and kept or dropped."""

import copy
import math
import sys
import time
from collections.abc import Callable, Mapping, Sequence
from datetime import UTC, datetime
from pathlib import Path
from typing import Any

from transformers import PreTrainedModel

from imkern.errors import ImkernError
from imkern.on_transformers.copies import shared_copy
from imkern.on_transformers.live import LiveClassifier, cutting_at, live_head
from imkern.on_transformers.patch import apply
from imkern.runtime.certificates.certificate import certified_requirements
from imkern.runtime.certificates.cover import cover_rows, rule_of
from imkern.runtime.certificates.fingerprint import fingerprints
from imkern.runtime.certificates.requirements import check_readable
from imkern.runtime.data.columns import Columns
from imkern.runtime.data.other_heads import SINGLE_LABEL
from imkern.runtime.data.rows import Row, Text, read_rows
from imkern.runtime.data.synonyms import Groups, Thesaurus
from imkern.runtime.folders import record
from imkern.runtime.predict.heads import Flagged
from imkern.runtime.solvers.config import IMConfig
from imkern.runtime.storage import checksums
from imkern.runtime.storage.formats import stored
from imkern.runtime.text.decoder import Decoder
from imkern.tools.costs import COSTS
from imkern.tools.evaluation.attack import Threat
from imkern.tools.evaluation.thresholds import flagged_head, flagging
from imkern.tools.hardening import stages
from imkern.tools.hardening.flagging import WINDOWS, by_label, with_windows
from imkern.tools.hardening.judge import (
    ROUNDS,
    Judge,
    Named,
    Scores,
    baseline,
    candidates_to_keep,
    lost,
)
from imkern.tools.hardening.result import HardenResult
from imkern.tools.hardening.settings import Hardening
from imkern.tools.hardening.split import Split, split, with_predictions
from imkern.tools.hardening.training_set import TrainingSet, is_flagged
from imkern.tools.training.loop import DivergedError
from imkern.tools.training.machine import Machine
from imkern.tools.training.processes import Processes
from imkern.tools.training.settings import MAX_ROWS
from imkern.tools.warp import repair
from imkern.tools.warp.history import DROPPING, History
from imkern.tools.warp.options import MAX_REPAIR_ROWS, REMAIN_MARGIN, Options, read_role
from imkern.tools.warp.options import MAX_ROWS as MAX_HELD_OUT
from imkern.tools.warp.reports import findings
from imkern.tools.warp.result import RepairResult

FORMAT = 2  # format 1 scored the rows that chose the stages
_SHARES = 1, 0.8, 0.65, 0.5, 0.35, 0.2  # of training's change to the weights, tried in turn
_USUAL_COST = 1.5  # points, of the whole change. A share costs about its square times this.
_UNMET = 3  # rows that a failed repair's notices name
_REMAIN = 2000  # rows whose predictions a repair keeps


class HardeningRun:
    """The constructor checks the settings and reads the rows. `harden` does the work."""

    def __init__(
        self,
        classifier: LiveClassifier,
        sources: tuple[object, object, object],  # rows, those to hold out, those that must hold
        synonyms: Groups | None,
        settings: Hardening,
        machine: Machine,
        history: History,
        drop_guards: bool,
        columns: Columns | None = None,
        label_map: Mapping[Any, Any] | None = None,
    ) -> None:
        _check_model(classifier, settings, machine)
        self._history, self._drop_guards = history.for_other_weights(), drop_guards
        self._early_notices, (rows, holdout, must_hold) = [*history.notices], sources
        self._columns, self._label_map = classifier.head.reading(columns), label_map
        self._settings, self._machine = settings, machine
        self._options = Options(
            backend=machine.backend, precision=settings.precision, max_cost=settings.max_cost
        )
        self._original = classifier.on(shared_copy(classifier.model))
        if settings.flag is not None:
            self._original = flagging(self._original, settings.flag)
        self._is_filter = isinstance(self._original.head, Flagged)
        self._threat = Threat(Thesaurus(synonyms), queries=settings.queries, seed=settings.seed)
        self._rule = rule_of(settings.cover, synonyms if "synonyms" in settings.cover else None)
        self._must_hold, guarded = None, []
        if must_hold is not None:
            self._must_hold = read_rows(
                must_hold, self._columns, most=MAX_REPAIR_ROWS, name="must_hold"
            )
            guarded = read_role(classifier, self._must_hold, "repair", 0, None)
            if self._rule:
                cover_rows(guarded, self._rule)  # refuses too many now, and not after training
        held = None if holdout is None else self._read(holdout, "holdout", MAX_HELD_OUT)
        self._must_hold_rows = guarded
        certified = certified_requirements(history.certificate or {"rows": []})
        mistakes = [row for row in certified if row.margin > REMAIN_MARGIN]
        kept_out = {row.text for row in guarded + mistakes}
        given = self._read(rows, "rows", MAX_ROWS)
        self._split = split(self._original, given, held, kept_out, settings.seed)
        scored = {row.text for row in self._split.scoring}
        if count := len(scored & {row.text for row in certified}):
            self._early_notices.append(
                f"The final repair keeps {count:,} of the scored rows right, since they were "
                "certified. That flatters their clean score."
            )
        parts = self._split.choosing, self._split.scoring
        truth = [(row.text, classifier.head.truth(row)) for part in parts for row in part]
        if self._is_filter:
            _check_filter(self._original, self._split)
        usual = COSTS[self._split.labelled and not self._is_filter]  # recall rests on few rows
        self._max_cost = usual if settings.max_cost is None else settings.max_cost
        spelling = classifier.encoder.tokenizer.spelling
        vocabulary, words = classifier.tokenizer.get_vocab(), spelling and spelling.words
        self.base = checksums.of_json([fingerprints(classifier.model), vocabulary, words])
        required = [(row.text, row.label) for row in guarded]
        self.identity = {
            "model": classifier.model.name_or_path,
            "data": checksums.of_json([self._split.texts, truth, required]),
            "synonyms": self._threat.thesaurus.name,
            "max_length": classifier.max_length,
            **stored(settings),
        }
        self._stages: list[Scores] = []
        shard = classifier.shard
        self._processes = Processes(classifier.model.device, shard.rank, shard.count)

    def _read(self, source: object, name: str, most: int) -> list[Row]:
        return read_rows(source, self._columns, most=most, name=name, labels="optional")

    def harden(self, work: Path | None = None) -> HardenResult:
        """`work` is a folder for what a killed run needs to resume."""
        if work:
            self._processes.check_same_progress(len([*work.glob("*.json")]))
        original, settings, backend = self._original, self._settings, self._machine.backend
        choosing, scoring = self._split.choosing, self._split.scoring
        if not self._split.labelled:
            flag = original.head.flag.label if isinstance(original.head, Flagged) else None
            original.head = live_head(original.model)  # no label of the user's is left to map
            frozen = original.frozen(None, backend)
            choosing, scoring = (with_predictions(frozen, rows) for rows in (choosing, scoring))
            if flag is not None:
                original = flagging(original, flag)
        self._judge = Judge(choosing, scoring, self._threat, settings, backend, work)
        self._best, self._notices = original, [*self._split.notices, *self._early_notices]
        self._stage("original", lambda: original, needed=True)
        self._original, texts = self._best, self._split.texts
        held, honest = [row.text for row in choosing], texts
        if self._is_filter:
            self._note_few_honest_rows(len(held := by_label(original, choosing)[0]))
            flagged = is_flagged(original.frozen(None, backend), self._split.learning)
            own = [text for text, is_own in zip(texts, flagged, strict=True) if is_own]
            honest = [text for text, is_own in zip(texts, flagged, strict=True) if not is_own]
            self._stage(WINDOWS, lambda: with_windows(original, own), needed=True)
        self._spell(honest := held + honest)
        check_readable(self._must_hold_rows, self._best)  # now, and not after training
        if settings.training:
            self._train(work)
        repaired = self._repair() if self._must_hold or self._history.certificate else None
        return self._result(repaired, honest)

    def _spell(self, honest: Sequence[Text]) -> None:
        """An earlier release's spelling lists private words, so it goes even for no gain."""
        earlier, keep = self._best.encoder.tokenizer.spelling, self._settings.keep
        is_private = earlier is not None and earlier.version < 5
        if self._settings.spelling:
            self._stage("spelling", lambda: stages.spell(self._best, honest, keep), is_private)
        elif is_private:
            self._notices.append(
                "The model keeps the spelling of an earlier release, which lists words of the rows "
                "that it learnt from. Leave out --no-spelling to replace it."
            )

    def _note_few_honest_rows(self, rows: int) -> None:
        if (rate := self._settings.false_positives) * (rows + 1) < 2:
            self._notices.append(
                f"Only {rows:,} honest rows chose the threshold, which is too few to measure "
                f"{100 * rate:g}% of false positives. That takes {math.ceil(2 / rate):,}."
            )

    @property
    def _last_kept(self) -> Scores:
        return [stage for stage in self._stages if stage["kept"]][-1]

    def _stage(
        self, name: str, make: Callable[[], LiveClassifier | None], needed: bool = False
    ) -> None:
        print(f"Stage {len(self._stages)}: {name}", file=sys.stderr)
        start = time.monotonic()
        if (made := make()) is None:
            return
        if name != "repair":  # whose certificate is for the threshold that it had
            made = self._judge.calibrated(made)
        scores: Scores = self._judge.deciding_scores(name, made)
        verdict: Scores = {"kept": True, "gain": 0.0, "cost": 0.0}
        if self._stages:
            verdict = self._verdict((name, made), scores["accuracy"]["clean"]["value"], needed)
        self._stages.append(
            {"name": name, **verdict, "seconds": time.monotonic() - start, **scores}
        )
        self._best = made if verdict["kept"] else self._best

    def _verdict(self, stage: Named, clean: float, needed: bool) -> Scores:
        cost, affordable = lost(self._last_kept, clean), self._affordable(clean)
        if needed and cost > 0 and not affordable:
            self._notices.append(
                f"The stage “{stage[0]}” is kept, though it cost {cost:.1f} points on clean text."
            )
        rounds = ROUNDS if affordable and not needed else 1  # more could change nothing
        found = self._judge.compare((self._last_kept["name"], self._best), stage, rounds)
        return {
            "kept": needed or (found.is_better and affordable),
            "gain": found.gain.points,
            "cost": cost,
            "attacked": found.rows,
            "unclear": rounds > 1 and not found.gain.is_clear,
            "weaker": found.gain.points > 0 and not found.is_better,
        }

    def _affordable(self, clean: float) -> bool:
        """Whether the optional stages together, ending at this clean score, cost little enough."""
        return lost(baseline(self._stages), clean) <= self._max_cost

    def _within_cost(self, start: LiveClassifier, trained: LiveClassifier) -> LiveClassifier:
        """The model with the largest affordable share of training. If none is, `trained` itself.

        A few hundred rows measure a cost only to about a point. So a share that usually costs too
        much is not tried, since it might pass by luck.
        """
        usual = [share for share in _SHARES if _USUAL_COST * share**2 <= self._max_cost]
        for share in usual or _SHARES[-1:]:
            made = stages.interpolated(start, trained, share)
            if self._affordable(self._judge.clean(self._judge.calibrated(made))):
                if share < 1:
                    self._notices.append(
                        f"To keep within --max-cost, {share:.0%} of training's change to the "
                        "weights was judged."
                    )
                return made
        return trained

    def _train(self, work: Path | None) -> None:
        """Both trainings start from the same model, so that only the IM connections differ."""
        if (kind := self._original.head.kind) != SINGLE_LABEL:
            self._notices.append(f"Training needs a single-label classifier, and this is {kind}.")
            return
        start, settings, machine = self._best, self._settings, self._machine
        rows = self._split.learning[: settings.rows]
        examples = TrainingSet(self._original, start, rows, machine.backend, settings.seed)
        search = examples.search(self._threat.thesaurus)

        def trained(name: str, connections: IMConfig | None) -> LiveClassifier | None:
            try:
                made = stages.train(
                    start,
                    search,
                    examples.texts,
                    examples.targets,
                    settings.of_training(len(examples.texts)),
                    connections,
                    machine,
                    self._processes,
                    self.base,
                    work and work / f"{name}.safetensors",
                )
            except DivergedError as error:
                self._notices.append(f"The stage “{name}” is dropped. {error}")
                return None
            return self._within_cost(start, made)

        self._stage("training", lambda: trained("training", None))
        if settings.connections:
            self._stage("IM connections", lambda: trained("IM connections", settings.connections))

    def _repair(self) -> RepairResult:
        """Its cost is judged on the rows that choose, or without labels by a trial repair."""
        results: list[RepairResult] = []
        remain = [Row(row.text, None, row.where) for row in self._split.learning[:_REMAIN]]
        holdout = self._split.choosing if self._split.labelled else None

        def repaired() -> LiveClassifier | None:
            best = self._best.on(_stored(self._best, copy.deepcopy(self._best.model)))
            judged = LiveClassifier(
                best.model, best.tokenizer, best.max_length, self._label_map, best.shard
            )
            sources = repair.Sources(self._must_hold, remain, holdout)
            result = repair.run(judged, sources, self._options, self._history, self._rule)
            results.append(result)
            return best if result.success else None

        self._stage("repair", repaired, needed=True)
        report = results[0].report
        self._notices += report["notices"]
        if not results[0].success:
            why = [f"{findings.VERDICTS[report['status']]}.", *findings.headline(report)]
            self._notices += [*why, *findings.unmet(report)[:_UNMET]]
            if self._history.certificate and not self._drop_guards:
                raise ImkernError(
                    "The hardened model would lose the guarantees of its earlier repairs, so "
                    f"nothing was written. {' '.join(why)} Try other options with a new --out, "
                    f"such as --no-training or fewer rows that must hold. {DROPPING}"
                )
            if self._history.certificate:
                self._notices.append("The guarantees of the model's earlier repairs are lost.")
        return results[0]

    def _flag_record(self) -> Scores | None:
        if not self._is_filter:
            return None
        heads = flagged_head(self._original), flagged_head(self._best)
        rate = {"false_positives": self._settings.false_positives}
        return dict(heads[1].flag.record() | rate | {"thresholds": [head.chance for head in heads]})

    def _result(self, repaired: RepairResult | None, honest: Sequence[Text]) -> HardenResult:
        print("The report's attack", file=sys.stderr)
        start, final = time.monotonic(), self._judge.final_scores(self._original, self._best)
        decoder = self._best.encoder.tokenizer.spelling
        report = {
            "format": FORMAT,
            "model": self._original.model.name_or_path,
            "date": datetime.now(UTC).strftime("%Y-%m-%d"),
            "labelled": self._split.labelled,
            "rows": len(self._split.texts),
            "max_cost": self._max_cost,
            "precision": self._settings.precision,
            "attack": self._threat.record(),
            "stages": self._stages,
            **final,
            "candidates": candidates_to_keep(decoder, honest)
            if isinstance(decoder, Decoder)
            else [],
            "flag": self._flag_record(),
            "repair": repaired and repaired.report["status"],
            "notices": [*dict.fromkeys(self._notices)],
            "seconds": time.monotonic() - start + sum(stage["seconds"] for stage in self._stages),
        }
        model, tokenizer = self._best.model, cutting_at(self._best.tokenizer, self._best.max_length)
        if model is self._original.model:  # which shares its weights with the caller's
            model = copy.deepcopy(model)
        kept = repaired if repaired and repaired.success else None
        return HardenResult(_stored(self._best, model).requires_grad_(), tokenizer, report, kept)


def _stored(classifier: LiveClassifier, model: PreTrainedModel) -> PreTrainedModel:
    """`model`, with any threshold and windows of the classifier in its config."""
    if isinstance(classifier.head, Flagged):
        model.config.update(classifier.head.settings())
    return model


def _check_filter(classifier: LiveClassifier, parts: Split) -> None:
    head = flagged_head(classifier)
    if any(len(row.text) > 1 for row in parts.learning):
        raise ImkernError("--flag is for single texts, and these rows are pairs.")
    for rows in (parts.choosing, parts.scoring) if parts.labelled else ():
        if not all(sides := by_label(classifier, rows)):
            raise ImkernError(
                f"--flag {head.flag.label} needs held-out rows with that label and without it, and "
                f"{len(sides[1]):,} of {len(rows):,} have it. Give more rows, or a --holdout."
            )


def _check_model(classifier: LiveClassifier, settings: Hardening, machine: Machine) -> None:
    if settings.connections and hasattr(classifier.model.config, record.KEY):
        raise ImkernError("This model has IM connections already, and they stay. Leave out --im.")
    if settings.connections:
        apply(shared_copy(classifier.model), settings.connections, machine.backend)
