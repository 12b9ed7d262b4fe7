"""A report as one HTML page, which has no script and loads nothing."""

import base64
import html
from collections.abc import Sequence

from imkern import text
from imkern.warp.certify.certificate import text_of
from imkern.warp.reports import findings
from imkern.warp.reports.record import FILE, Record, covers, of_role

_LISTED, _CLASSES, _WIDTH = 200, 12, 400
_POLICY = "default-src 'none'; img-src data:; style-src 'unsafe-inline'"
_STYLE = """
body { font: 16px/1.5 system-ui, sans-serif; color: #1c1f23; background: #fff;
       max-width: 56rem; margin: 2rem auto; padding: 0 1rem; overflow-wrap: break-word }
h1 { font-size: 1.5rem; padding: .7rem 1rem; border-left: .4rem solid }
h1.repaired { background: #e6f4ea; border-color: #1e7e34 }
h1.partial { background: #fff4dc; border-color: #b26a00 }
h2 { font-size: 1.15rem; margin: 2rem 0 .5rem }
.table { overflow-x: auto }
table { border-collapse: collapse; width: 100%; font-size: .9rem }
th, td { text-align: left; vertical-align: top; padding: .3rem .8rem .3rem 0;
         border-bottom: 1px solid #dde1e6; max-width: 26rem; unicode-bidi: plaintext }
img { max-width: 100%; width: 40rem }
"""


def _tag(name: str, words: object) -> str:
    """All text passes through here."""
    return f"<{name}>{html.escape(text.printable(words))}</{name}>"


def _rest(items: Sequence[object]) -> str:
    more = len(items) - _LISTED
    return _tag("p", f"{FILE} has the other {more:,}.") if more > 0 else ""


def _table(header: Sequence[str], lines: Sequence[Sequence[object]]) -> str:
    rows = [[_tag("th", name) for name in header]] if header else []
    rows += [[_tag("td", cell) for cell in line] for line in lines[:_LISTED]]
    body = "\n".join(f"<tr>{''.join(cells)}</tr>" for cells in rows)
    return f'<div class="table"><table>\n{body}\n</table></div>{_rest(lines)}'


def _section(title: str, items: Sequence[str]) -> list[str]:
    listed = "\n".join(_tag("li", item) for item in items[:_LISTED])
    return [_tag("h2", title), f"<ul>\n{listed}\n</ul>{_rest(items)}"] if items else []


def _shown(parts: Sequence[str]) -> str:
    return " | ".join(p if len(p) <= _WIDTH else f"{p[:_WIDTH]}…" for p in parts)


def _facts(report: Record) -> list[tuple[str, object]]:
    facts = {
        "Model": report["model"] or "one that was built in memory",
        "Head": report.get("head"),
        "Changed layer": report["options"]["layer"],
        "Saved as": f"{report['dtype']}, for texts of up to {report['max_length']} tokens",
        "Date": report.get("date"),
        "Fingerprint of the weights": report.get("fingerprint"),
    }
    return [(name, value) for name, value in facts.items() if value]


def _guaranteed(report: Record) -> list[str]:
    options, unit = report["options"], report.get("unit", "rows")
    repair, remain, inherited = (
        sum(row["status"] == "holds" for row in of_role(report, role))
        for role in ("repair", "remain", "inherited")
    )
    claims = [
        (repair, f"to repair are right, by a gap in logits of at least {options['margin']:g}."),
        (
            remain,
            f"to keep have a gap of at least {options['remain_margin']:g}, or are no worse "
            f"if they began below that, as {len(findings.weak(report)):,} did.",
        ),
        (inherited, "of earlier repairs still have their margins."),
    ]
    found = [f"{count:,} {unit} {claim}" for count, claim in claims if count]
    return found + findings.beyond_the_rows(report)


def _not_guaranteed(report: Record) -> list[str]:
    other = "a text with two changes" if covers(report) else "a typo"
    named = "other than those above" if report.get("precisions") else "such as int8"
    return [
        f"Any other text. A paraphrase of a repaired row, or {other}, can still fail.",
        "That other predictions stay as they were.",
        f"The model after more training, or in a precision {named}.",
        findings.radius_note(report),
        "That the files are genuine. Nothing is signed: “imkern verify” detects only accidents.",
    ]


def _effects(effects: Record | None) -> list[str]:
    parts = [
        _tag("h2", "Accuracy on other rows"),
        _tag("p", f"{findings.effects_source(effects)}."),
    ]
    if not (effects and effects["rows"]):
        return parts
    parts += [_table(*findings.accuracies(effects, _CLASSES))]
    if (count := len(effects["classes"])) > _CLASSES:
        every = _table(*findings.accuracies(effects))
        parts.append(f"<details>{_tag('summary', f'All {count} classes')}{every}</details>")
    parts.append(_tag("p", findings.flips_test(effects)))
    flips = [
        [row["where"], _shown(row["text"]), row["label"], row["before"], row["after"]]
        for row in sorted(effects["flipped"], key=lambda row: row["before"] != row["label"])
    ]
    if flips:
        parts.append(_tag("h2", f"Predictions that flipped ({len(flips):,})"))
        parts.append(_table(["row", "text", "label", "before", "after"], flips))
    return parts


def page(report: Record, plot: bytes) -> str:
    """`plot` is a PNG."""
    verdict = findings.VERDICTS[report["status"]]
    repaired = [
        [
            r["where"],
            _shown(text_of(r)),
            r["label"],
            f"{r['gap_before']:.2f}",
            f"{r['gap_after']:.2f}",
        ]
        for r in sorted(of_role(report, "repair"), key=lambda row: row["gap_before"])
    ]
    image = base64.b64encode(plot).decode()
    parts = [
        '<!doctype html>\n<html lang="en">\n<meta charset="utf-8">',
        '<meta name="viewport" content="width=device-width, initial-scale=1">',
        f'<meta http-equiv="Content-Security-Policy" content="{_POLICY}">',
        _tag("title", verdict),
        f"<style>{_STYLE}</style>",
        f'<h1 class="{html.escape(report["status"])}">{verdict}</h1>',
        _table((), _facts(report)),
        *_section("What is guaranteed", _guaranteed(report)),
        *_section("What is not", _not_guaranteed(report)),
        *_section("Unmet", findings.unmet(report)),
        *_section("Notices", report["notices"]),
        *_effects(report["side_effects"]),
        _tag("h2", "Margins"),
        _tag("p", "A gap is the right answer's logit less the largest other. Above 0 it wins."),
        _table(*findings.margins(report)),
        f'<p><img alt="Gaps before and after" src="data:image/png;base64,{image}"></p>',
        _tag("h2", f"To repair ({len(repaired):,})"),
        _table(["row", "text", "label", "gap before", "gap after"], repaired),
        _tag("p", "This page holds the text of these rows. Share it only as you would them."),
        "</html>\n",
    ]
    return "\n".join(parts)
