"""A sweep's results: as advice for a reader, as a plot, and as a record."""

from collections.abc import Iterator, Mapping, Sequence
from dataclasses import asdict, dataclass
from itertools import groupby
from pathlib import Path
from statistics import fmean, median

from imkern.runtime.display import counted, printable
from imkern.tools import plots
from imkern.tools.bench import records
from imkern.tools.bench.records import Record, duration, spread
from imkern.tools.bench.serving import OURS
from imkern.tools.bench.serving.changes import Changes
from imkern.tools.bench.serving.sweep import P99_RUNS, Limits, Setting, best, fastest
from imkern.tools.bench.serving.traffic import Traffic
from imkern.tools.bench.timing import noise, percentile, runs_for
from imkern.tools.reports.document import Document, Section, Table

_MARKERS = "osD^vP*X"


@dataclass(frozen=True)
class Results:
    model: str
    source: str  # of the texts
    traffic: Traffic
    settings: Sequence[Setting]
    limits: Limits
    reference: str  # the precision with which answers were compared
    left_out: Mapping[str, str]  # why imkern refused each precision
    profiled: tuple[Setting, Mapping[str, float]] | None = None

    @property
    def best(self) -> Setting | None:
        return best(self.settings, self.limits)

    @property
    def device(self) -> str:
        return self.settings[0].model.device


def _case_name(setting: Setting) -> str:
    return f"batches of {setting.batch_size}, {counted(setting.threads, 'threads')}"


def _described(setting: Setting) -> Record:
    contender = setting.contender
    sizes = {"threads": setting.threads, "batch_size": setting.batch_size}
    return {"runtime": contender.runtime, "precision": contender.precision, **sizes}


def record(results: Results) -> Record:
    cases: dict[str, Record] = {}
    for setting in results.settings:
        sizes = {"batch_size": setting.batch_size, "threads": setting.threads}
        case = cases.setdefault(_case_name(setting), {**sizes, "contenders": {}})
        over = {"over_budget": setting.is_too_slow(results.limits)}
        case["contenders"][setting.contender.name] = over | setting.summary()
    traffic, profiled = results.traffic, results.profiled
    return records.record(
        results.device,
        sorted({own.contender.runtime for own in results.settings} - {OURS}),
        model=results.model,
        texts={
            "count": len(traffic.texts),
            "mean_tokens": fmean(traffic.tokens),
            "most_tokens": max(traffic.tokens),
            "truncated": traffic.truncated,
        },
        limits=asdict(results.limits),
        best=results.best and _described(results.best),
        reference=results.reference,
        changes={own.contender.name: own.changes._asdict() for own in results.settings},
        left_out=results.left_out,
        profile=profiled and _described(profiled[0]) | {"seconds": profiled[1]},
        cases=[{"name": name, **case} for name, case in cases.items()],
    )


def _rate(setting: Setting) -> str:
    return f"{setting.rate:,.0f}" if setting.rate >= 10 else f"{setting.rate:.2g}"


def _changed(changes: Changes) -> str:
    share = f" ({100 * changes.share:.2g}%)" if 0 < changes.share < 0.995 else ""
    return f"{changes.changed:,} of {changes.of:,}{share}"


def _in_words(setting: Setting, results: Results) -> str:
    contender = setting.contender
    words = contender.precision if contender.runtime == OURS else contender.name
    if len({own.threads for own in results.settings}) > 1:
        words += f" on {counted(setting.threads, 'threads')}"
    return f"{words} in batches of {setting.batch_size}"


def _verdict(results: Results) -> str:
    if (chosen := results.best) is None:
        return "No setting is within the limits."
    contender, batches = chosen.contender, f"in batches of {counted(chosen.batch_size, 'texts')}"
    if contender.runtime != OURS:
        return f"The fastest is {_in_words(chosen, results)}."
    flags = [f"--precision {contender.precision}"] if chosen.model.runner.precision else []
    flags += [f"--threads {chosen.threads}"] if results.device == "cpu" else []
    return f"Serve it {'with ' * bool(flags)}{' '.join(flags) or 'as it is'}, {batches}."


def _for_the_best(chosen: Setting, results: Results) -> Iterator[str]:
    budget, seconds = duration(results.limits.p99_s), chosen.seconds
    most = f"It answers {_rate(chosen)} texts a second, the most within a p99 of {budget}."
    if (p99 := percentile(seconds, 99)) is None:
        yield most
        yield (
            f"Its slowest run of {len(seconds)} took {duration(max(seconds))}. p99 needs "
            f"{P99_RUNS} runs, so raise --seconds to be sure."
        )
    else:
        yield f"{most} Its own p99 is {duration(p99)}."
    exact = f"{OURS}, {results.reference}"
    plain = best((own for own in results.settings if own.contender.name == exact), results.limits)
    if chosen.contender.name != exact:
        changed = f"changes {_changed(chosen.changes)} {chosen.changes.what}"
        gain = plain and f"{chosen.rate / plain.rate:.1f} times as fast as {results.reference}"
        yield f"It is {gain}, and {changed}." if gain else f"It {changed}."
    second = best((own for own in results.settings if own is not chosen), results.limits)
    margin = sum(noise(own.seconds) or 0 for own in (chosen, second) if own)
    if second and chosen.rate < (1 + margin) * second.rate:
        yield f"Within the noise, {_in_words(second, results)} is as fast."


def _against_the_others(results: Results) -> Iterator[str]:
    """Why no faster setting was chosen."""
    chosen, limits = results.best, results.limits
    faster = [own for own in results.settings if not chosen or own.rate > chosen.rate]
    in_time = [own for own in faster if not own.is_too_slow(limits)]
    late = [own for own in faster if not own.changes_too_much(limits)]
    budget = f"--budget {1000 * limits.p99_s:g}"
    reasons = {f"--max-changed {100 * limits.changed:g}%": in_time, budget: late if chosen else []}
    for limit, settings in reasons.items():
        if other := fastest(settings):
            start = "Faster, but over" if chosen else "Over"
            yield f"{start} {limit}: {_in_words(other, results)}, at {_rate(other)} texts a second."
    if not chosen and (late or not in_time):
        quickest = min(late or faster, key=lambda own: median(own.seconds))
        took = f"took up to {duration(max(quickest.seconds))}"
        yield f"The quickest is over {budget}: {_in_words(quickest, results)} {took}."


def _table(results: Results) -> Table:
    rows, chosen = [], results.best
    for name, group in groupby(results.settings, lambda setting: setting.contender.name):
        for number, setting in enumerate(group):
            seconds = setting.seconds
            times = median(seconds), percentile(seconds, 90), percentile(seconds, 99)
            late = "too slow" if setting.is_too_slow(results.limits) else ""
            rate = f"{_rate(setting)} {'best' if setting is chosen else late}"
            rows.append(
                [
                    *("" if number else name, setting.threads, setting.batch_size, rate),
                    *(*map(duration, times), spread(noise(seconds))),
                    "" if number else _changed(setting.changes),
                ]
            )
    changed = f"changed {results.settings[0].changes.what}"
    header = "", "threads", "batch", "texts/s", "p50", "p90", "p99", "noise", changed
    return Table(header, rows)


def _method(results: Results) -> Iterator[str]:
    traffic = results.traffic
    truncated = f", {traffic.truncated:,} truncated" if traffic.truncated else ""
    length = f"{fmean(traffic.tokens):.0f} tokens on average{truncated}"
    yield f"{results.model}, on {records.hardware(results.device)}"
    yield f"{counted(len(traffic.texts), 'texts')} from {results.source}: {length}"
    yield (
        f"Times run from texts to answers. p90 needs {runs_for(90)} runs, and p99 {P99_RUNS}. "
        f"Changes are from {results.reference}."
    )
    if results.left_out:
        yield (
            f"imkern would refuse to serve it in {', '.join(results.left_out)}. "
            "Give one as --precision to see why."
        )


def _profile(results: Results) -> Iterator[Section]:
    if results.profiled:
        setting, parts = results.profiled
        total = sum(parts.values())
        rows = [[name, duration(time), f"{time / total:.1%}"] for name, time in parts.items()]
        heading = f"A batch of {setting.batch_size} in {setting.contender.precision}, on one thread"
        yield Section(heading, [Table(("", "time", "share"), rows)])


def document(results: Results) -> Document:
    chosen = results.best
    reasons = [*(_for_the_best(chosen, results) if chosen else ()), *_against_the_others(results)]
    sections = Section("", reasons), Section("", [_table(results)]), *_profile(results)
    return Document(_verdict(results), [*sections, Section("", [*_method(results)])])


def _point(setting: Setting) -> tuple[float, float]:
    return 1000 * (percentile(setting.seconds, 99) or max(setting.seconds)), setting.rate


def plot(results: Results, path: Path) -> None:
    """Throughput against latency, with a line through each contender's batch sizes."""
    names = [*dict.fromkeys(setting.contender.name for setting in results.settings)]
    counts = [*dict.fromkeys(setting.threads for setting in results.settings)]
    with plots.figure(path, height=5.2) as (axes,):
        lines = groupby(results.settings, lambda own: (own.contender.name, own.threads))
        for (name, threads), group in lines:
            line, colour = [*group], f"C{names.index(name)}"
            style = {"color": colour, "marker": _MARKERS[counts.index(threads) % len(_MARKERS)]}
            label = f"{name}, {counted(threads, 'threads')}: {line[0].changes.share:.1%} changed"
            dashes = ":" if line[0].changes_too_much(results.limits) else "-"
            points = zip(*map(_point, line), strict=True)
            axes.plot(*points, **style, linestyle=dashes, linewidth=1, label=label)
            for setting in line:
                if len(setting.seconds) < P99_RUNS:
                    axes.plot(*_point(setting), **style, markerfacecolor="white")
                beside = {"xytext": (5, -10), "textcoords": "offset points", "fontsize": 8}
                axes.annotate(str(setting.batch_size), _point(setting), color=colour, **beside)
        axes.axvline(1000 * results.limits.p99_s, color="0.6", linestyle="--", label="the budget")
        if chosen := results.best:
            axes.plot(*_point(chosen), "ok", markersize=15, fillstyle="none", label="the best")
        axes.set(ylabel="Texts a second", ylim=(0, None))
        plots.logarithmic(axes, "x")
        axes.set_xlabel(
            "p99 of a batch, in ms. A number is the batch's size.\n"
            f"A hollow point is the slowest of under {P99_RUNS} runs."
        )
        axes.figure.suptitle(f"{printable(results.model)[-70:]}\n{_verdict(results)}")
        axes.figure.legend(loc="outside lower center", ncols=2, fontsize=8)
