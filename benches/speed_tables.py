"""The tables and the plot of the records of speed."""

from math import inf
from statistics import fmean, geometric_mean, median

from benches.limits import DENSE, EIGHT_BITS, SEVEN_BITS, SHORT
from benches.loop import FLOOR
from benches.race import bits, least_lead, milliseconds_of, precision_of, rivals_of, runtime_of
from benches.runtimes import RUNTIMES
from imkern.tools import plots
from imkern.tools.bench.records import duration
from imkern.tools.reports.markdown import table as markdown

ACCURATE = 0.0025  # an error that counts as none
LEAST_ERROR = 1e-4  # on the plot's axis
MARKERS = {"fp32": "o", "bf16": "s", "fp16": "P", "int16": "D", "int8": "^"}
COLOURS = {"imkern": "C3", "transformers": "0.55", "eager autograd": "0.55"}
COLOURS |= dict(zip(RUNTIMES, ("C0", "C4", "C5", "C2", "C1", "C9"), strict=True))


def shape(name):
    return name.replace("x", " × ").replace("sst2", "SST-2")


def percent(error):
    return f"{100 * error:.2g}%" if error >= LEAST_ERROR else f"under {LEAST_ERROR:.2%}"


def milliseconds(runs):
    return f"{float(f'{median(runs):.3g}'):g}"


def _ours(names):
    return [name for name in names if runtime_of(name) == "imkern" and name.count(",") == 1]


def _lead(times, ours, rivals):
    return f"{least_lead(times, ours, rivals):.2f}×" if rivals else ""


def _leads(times, errors, variant=""):
    """At each of our precisions, and then among the accurate settings."""
    accurate = [name for name in times if errors.get(name, inf) <= ACCURATE]
    theirs = [name for name in accurate if runtime_of(name) != "imkern"]
    fastest = min(_ours(accurate), key=lambda name: median(times[name]))
    same_width = (_lead(times, name + variant, rivals_of(name, times)) for name in _ours(errors))
    return [*same_width, _lead(times, fastest + variant, theirs)]


def _table_of_leads(records, rows):
    ours = _ours(next(iter(records.values()))["errors"])
    return markdown(["Model", "Batch", *map(precision_of, ours), f"Within {ACCURATE:.2%}"], rows)


def _ceiling(case, times, name, limits):
    """The lead with the weights in the cache, or if nothing but the products took time."""
    rivals = rivals_of(name, times)
    if case == SHORT:
        return least_lead(times, f"{name}, in cache", rivals)
    return least_lead(times, name, rivals) / limits["shares"][case][name]["products"]


def leads(records, limits):
    rows = []
    for model, record in records.items():
        cases = {SHORT: milliseconds_of(limits[model])[SHORT]} | milliseconds_of(record)
        for case, times in cases.items():
            cells = _leads(times, record["errors"])
            for at, name in enumerate(_ours(record["errors"])):
                cells[at] += f" ({_ceiling(case, times, name, limits[model]):.2f})"
            rows.append([model, shape(case), *cells])
    return _table_of_leads(records, rows)


def short_leads(records, limits):
    rows = [
        [model, shape(SHORT), *_leads(milliseconds_of(limits[model])[SHORT], record["errors"])]
        for model, record in records.items()
    ]
    return _table_of_leads(records, rows)


def peak_rates(records):
    rates = [rate for record in records for rate in record["peak_gflops"]]
    return f"The runs' peak rates were {min(rates):.0f} to {max(rates):.0f} GFLOP/s."


def classifiers(records):
    rows = [
        [model, shape(case), *_leads(times, record["errors"], ", classifier")]
        for model, record in records.items()
        for case, times in milliseconds_of(record).items()
    ]
    return _table_of_leads(records, rows)


def short_times(limits):
    cases = [milliseconds_of(record)[SHORT] for record in limits.values()]
    names = sorted({name for times in cases for name in times}, key=str.lower)
    rows = [
        [name, *(milliseconds(own[name]) if name in own else "" for own in cases)] for name in names
    ]
    rates = (f"{median(record['peak_gflops']):.0f}" for record in limits.values())
    return markdown(["Setting", *limits], [*rows, ["The peak rate, GFLOP/s", *rates]])


def shares(limits):
    rows = [
        [model, shape(case)]
        + [f"{own['products']:.0%} and {own['attention']:.0%}" for own in found.values()]
        for model, record in limits.items()
        for case, found in record["shares"].items()
    ]
    ours = _ours(next(iter(limits.values()))["errors"])
    return markdown(["Model", "Batch", *map(precision_of, ours)], rows)


def eighth_bit(records, limits):
    rows = []
    for model, record in limits.items():
        errors, times = records[model]["errors"], milliseconds_of(record)[DENSE]
        rival = min(errors[name] for name in rivals_of(SEVEN_BITS, errors))
        found = errors[SEVEN_BITS], rival, record["errors"][EIGHT_BITS]
        rows.append([model, *map(percent, found), _lead(times, SEVEN_BITS, [EIGHT_BITS])])
    header = "Model", "Our error", "The least of any rival's", "Ours with eight bits"
    return markdown([*header, f"Time at {shape(DENSE)}"], rows)


def times(records):
    """Every contender's median time over the runs, beside its error."""
    parts = []
    for model, record in records.items():
        cases, found = milliseconds_of(record), record["errors"]
        rows = [
            [name, percent(found[name]) if name in found else ""]
            + [milliseconds(times[name]) for times in cases.values()]
            for name in next(iter(cases.values()))
        ]
        rates = ", ".join(f"{rate:.0f}" for rate in record["peak_gflops"])
        table = markdown(["Setting", "Error", *map(shape, cases)], rows)
        parts.append(f"### {model}\n\nThe runs' peak rates were {rates} GFLOP/s.\n\n{table}")
    return "\n\n".join(parts)


def loop(record):
    """A row for each work and precision, and a column for each rival and batch."""
    rows = {}
    for case, times in milliseconds_of(record).items():
        work, batch = case.split(", ")
        for name in _ours(times):
            for rival in rivals_of(name, times):
                cells = rows.setdefault(f"{work}, {precision_of(name)}", {})
                cell = _lead(times, name, [rival])
                if FLOOR in times and precision_of(name) == precision_of(FLOOR):
                    cell += f" ({least_lead(times, FLOOR, [rival]):.2f})"
                cells[f"{runtime_of(rival)}, {shape(batch)}"] = cell
    header = next(iter(rows.values()))
    return markdown(["", *header], [[row, *map(cells.get, header)] for row, cells in rows.items()])


def server_costs(cases):
    rows = [
        [
            case["name"],
            f"{1e6 * case['contenders']['imkern']['median_s']:.0f} µs",
            f"{case['ratio']:.2f}×",
        ]
        for case in cases
    ]
    return markdown(["Requests", "For each text", "Over a bare request"], rows)


def _paired(contenders, rival):
    """The median over the batches of its time over ours."""
    if rival not in contenders:
        return ""
    pairs = zip(contenders[rival]["samples_s"], contenders["imkern"]["samples_s"], strict=True)
    return f"{median(theirs / ours for theirs, ours in pairs):.2f}×"


def training_steps(cases):
    rows = []
    for case in cases:
        ours, eager, floor = map(case["contenders"].get, ("imkern", "eager", "floor"))
        leads = (_paired(case["contenders"], rival) for rival in ("eager", "torch.compile"))
        peaks = " and ".join(f"{own['peak_bytes'] / 2**20:,.0f}" for own in (ours, eager))
        shares = (
            f"{part / ours['median_s']:.0%}" for part in (ours["optimiser_s"], floor["median_s"])
        )
        rows.append(
            [case["model"], case["precision"], duration(ours["median_s"]), *leads, peaks, *shares]
        )
    header = "Model", "Products", "Our step", "eager", "torch.compile"
    return markdown([*header, "Peak MiB: ours and eager's", "Optimiser", "Floor"], rows)


def fine_tunings(cases):
    rows = []
    for title, name in ("Stock", "eager"), ("Fused", "imkern"):
        runs = [case["contenders"][name] for case in cases]
        scores = [100 * run["accuracy"] for run in runs]
        rate = fmean(run["texts_per_s"] for run in runs)
        rows.append([title, *(f"{score:.1f}" for score in (*scores, fmean(scores))), f"{rate:.0f}"])
    return markdown(
        ["", *(f"Seed {case['seed']}" for case in cases), "Mean", "Rows a second"], rows
    )


def _typical(record, name):
    return geometric_mean(median(times[name]) for times in milliseconds_of(record).values())


def _plot_model(axes, model, record):
    for name, error in record["errors"].items():
        ours = runtime_of(name) == "imkern"
        point = 100 * max(error, LEAST_ERROR), _typical(record, name)
        style = {"color": COLOURS[runtime_of(name)], "marker": MARKERS[precision_of(name)]}
        axes.plot(*point, **style, markersize=7 if ours else 5, alpha=1 if ours else 0.8)
    own = sorted(
        (100 * max(record["errors"][name], LEAST_ERROR), _typical(record, name))
        for name in _ours(record["errors"])
    )
    axes.plot(*zip(*own, strict=True), color=COLOURS["imkern"], linewidth=0.8)
    axes.axvline(100 * ACCURATE, color="0.8", linewidth=0.8, linestyle=":", zorder=0)
    axes.set(title=model, xlabel="Error of the hidden states, %", ylabel="Time, ms")
    axes.set_xscale("log")
    plots.logarithmic(axes)
    axes.set_xticks([0.01, 0.1, 1, 10, 100], ["≤0.01", "0.1", "1", "10", "100"])


def _plot_loop(axes, case, times):
    names = [name for name in times if name != FLOOR]
    names.sort(key=lambda name: (bits(precision_of(name)), -median(times[name])))
    lengths = [median(times[name]) for name in names]
    bars = axes.barh(names, lengths, color=[COLOURS[runtime_of(name)] for name in names])
    axes.bar_label(bars, [milliseconds(times[name]) for name in names], padding=2, fontsize=8)
    axes.set(title=f"An IM layer's unrolled loop\n{shape(case)}", xlabel="Time, ms")
    axes.margins(x=0.12)


def plot(path, records, loop_record):
    """A panel for each model, with a point for each setting, and two for the loop."""
    from matplotlib.lines import Line2D

    with plots.figure(path, 2, 3, height=3.6) as panels:
        for axes, model in zip(panels[:2] + panels[3:5], records, strict=True):
            _plot_model(axes, model, records[model])
        compiled = [
            case
            for case, times in milliseconds_of(loop_record).items()
            if "torch.compile, fp32" in times
        ]
        for axes, case in zip(panels[2::3], compiled, strict=True):
            _plot_loop(axes, case, milliseconds_of(loop_record)[case])
        names = [name for record in records.values() for name in record["errors"]]
        keys = [
            Line2D([], [], color=COLOURS[runtime], linewidth=5, label=runtime)
            for runtime in dict.fromkeys(map(runtime_of, names))
        ] + [
            Line2D([], [], color="0.2", marker=MARKERS[precision], linestyle="", label=precision)
            for precision in dict.fromkeys(map(precision_of, names))
        ]
        figure = panels[0].figure
        figure.legend(handles=keys, ncols=len(keys), loc="outside upper center", handlelength=1)
        cases = ", ".join(map(shape, milliseconds_of(next(iter(records.values())))))
        note = f"Two CPU cores. A point's time is the geometric mean over batches of {cases}."
        figure.supxlabel(f"{note} The dotted line is at {ACCURATE:.2%}.", fontsize=9)
