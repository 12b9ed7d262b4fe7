"""Covers: a row's margin, guaranteed for every text that is one typo or synonym away."""

from collections.abc import Iterable, Iterator, Sequence
from dataclasses import replace

from imkern.errors import ImkernError
from imkern.runtime import display
from imkern.runtime.certificates.requirements import Cover, Requirement
from imkern.runtime.data.synonyms import SYNONYMS, Groups, read_synonyms
from imkern.runtime.text import edits
from imkern.runtime.text.edits import KINDS, Rule

MAX_VARIANTS, MAX_CHARACTERS = 50_000, 500_000_000


def kinds_of(cover: str | Iterable[str]) -> tuple[str, ...]:
    asked = [kind.strip() for kind in cover.split(",")] if isinstance(cover, str) else list(cover)
    if any(kind not in KINDS for kind in asked):
        raise ImkernError(f"cover={asked!r} must name some of {KINDS}.")
    return tuple(kind for kind in KINDS if kind in asked)


def rule_of(cover: str | Iterable[str], synonyms: Groups | None = None) -> Rule | None:
    """From `imkern.repair`'s `cover` and `synonyms`."""
    if "synonyms" in (asked := kinds_of(cover)):
        return Rule(asked, read_synonyms(SYNONYMS if synonyms is None else synonyms))
    if synonyms is not None:
        raise ImkernError("A list of synonyms was given, and cover does not name synonyms. Add it.")
    return Rule(asked) if asked else None


def cover_rows(rows: Sequence[Requirement], rule: Rule) -> int:
    """Gives each row a cover, and counts their variants without making them."""
    rules = {words: rule.within(words) for words in {row.text for row in rows}}
    counts = {words: own.count(words) for words, own in rules.items()}
    if (count := sum(counts[row.text] for row in rows)) > MAX_VARIANTS:
        raise ImkernError(
            f"The rows to repair have {count:,} variants, which is past the limit of "
            f"{MAX_VARIANTS:,}. Cover fewer rows, or shorter ones."
        )
    if (size := sum(counts[row.text] * sum(map(len, row.text)) for row in rows)) > MAX_CHARACTERS:
        raise ImkernError(
            f"The variants of the rows to repair have {size:,} characters, which is past the "
            f"limit of {MAX_CHARACTERS:,}. Cover fewer rows, or shorter ones."
        )
    for row in rows:
        row.covers.append(Cover(rules[row.text], row.margin))
    return count


def variants_of(row: Requirement) -> Iterator[Requirement]:
    for cover in row.covers:
        for change in cover.rule.changes(row.text):
            if (changed := edits.changed(row.text, change)) not in cover.exceptions:
                where = f"{row.where}, with {display.quoted([change.word])}"
                yield replace(
                    row, text=changed, margin=cover.margin, where=where, covers=[], from_cover=cover
                )
