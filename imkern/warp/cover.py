"""Guarantees over words: a row's margin, for every text that is one change away from it."""

from collections.abc import Iterable, Iterator, Sequence
from dataclasses import replace
from itertools import chain, islice
from typing import Any

from imkern import text
from imkern.data import variants
from imkern.data.variants import KINDS, SYNONYMS, Rule, read_synonyms
from imkern.warp.requirements import Cover, Requirement

MAX_VARIANTS = 50_000


def kinds_of(cover: str | Iterable[str]) -> tuple[str, ...]:
    asked = [kind.strip() for kind in cover.split(",")] if isinstance(cover, str) else list(cover)
    if any(kind not in KINDS for kind in asked):
        raise ValueError(f"cover={asked!r} must name some of {KINDS}.")
    return tuple(kind for kind in KINDS if kind in asked)


def rule_of(cover: str | Iterable[str], synonyms: Any = None) -> Rule | None:
    """From `imkern.repair`'s `cover` and `synonyms`."""
    if "synonyms" in (asked := kinds_of(cover)):
        return Rule(asked, read_synonyms(SYNONYMS if synonyms is None else synonyms))
    if synonyms is not None:
        raise ValueError("A list of synonyms was given, and cover does not name synonyms. Add it.")
    return Rule(asked) if asked else None


def cover_rows(rows: Sequence[Requirement], rule: Rule) -> int:
    """Gives each row a cover, and counts their variants without making them."""
    rules = {words: rule.within(words) for words in {row.text for row in rows}}
    changes = chain.from_iterable(rules[row.text].changes(row.text) for row in rows)
    if (count := sum(1 for _ in islice(changes, 10 * MAX_VARIANTS))) > MAX_VARIANTS:
        many = f"{count:,}" + (" or more" if count == 10 * MAX_VARIANTS else "")
        raise ValueError(
            f"The rows to repair have {many} variants, which is past the limit of "
            f"{MAX_VARIANTS:,}. Cover fewer rows, or shorter ones."
        )
    for row in rows:
        row.covers.append(Cover(rules[row.text], row.margin))
    return count


def variants_of(row: Requirement) -> Iterator[Requirement]:
    for cover in row.covers:
        for change in cover.rule.changes(row.text):
            if (changed := variants.changed(row.text, change)) not in cover.exceptions:
                where = f"{row.where}, with {text.quoted([change.word])}"
                yield replace(
                    row, text=changed, margin=cover.margin, where=where, covers=[], under=cover
                )
