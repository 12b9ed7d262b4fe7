"""Rows that must leave no trace in a certificate or a report."""

import re
from collections.abc import Iterable, Sequence
from typing import Any

from imkern.runtime import display
from imkern.runtime.certificates.certificate import Certificate, Record, counts, text_of
from imkern.runtime.data.columns import Columns
from imkern.runtime.data.rows import read_rows
from imkern.tools.warp.options import MAX_ROWS

_LISTS = "notices", "opposed_by", "costliest", "left_out"  # of sentences that may quote a row
_QUOTATION = re.compile(r""" \(['"]""")  # how a sentence begins to quote one


def _plain(text: str) -> str:
    return " ".join(text.casefold().split())


def _key(text: Iterable[str]) -> frozenset[str]:
    return frozenset(map(_plain, text))


class Forgotten:
    """Letter case and spacing do not count, and a single text also matches a pair that has it."""

    def __init__(self, source: object, columns: Columns | None = None) -> None:
        rows = read_rows(source, columns, most=MAX_ROWS, name="forget", labels="optional")
        self._where = {_key(row.text): row.where for row in rows}
        self._found, self._lost_covers = set[frozenset[str]](), set[frozenset[str]]()

    def __contains__(self, text: Sequence[str]) -> bool:
        matches = {_key(text), *(_key([part]) for part in text)} & self._where.keys()
        self._found |= matches
        return bool(matches)

    def result(self) -> Record:
        """Of all the records that it has been through."""
        absent = [where for key, where in self._where.items() if key not in self._found]
        return {"found": len(self._found), "absent": absent, "lost_covers": len(self._lost_covers)}

    def _kept(self, rows: Iterable[Record]) -> list[Record]:
        """A cover that lists such a text as an exception cannot be checked without it, and goes."""
        kept = [dict(row) for row in rows if text_of(row) not in self]
        for row in (row for row in kept if row.get("covers")):
            own = [
                cover
                for cover in row["covers"]
                if not any(map(self.__contains__, cover["exceptions"]))
            ]
            self._lost_covers |= {_key(text_of(row))} if own != row["covers"] else set()
            row["covers"] = own
        return kept

    def from_certificate(self, certificate: Certificate) -> Certificate:
        """It counts what went, so that it still matches the certificate that was published."""
        if "rows" not in certificate:
            return certificate
        if (rows := self._kept(certificate["rows"])) == certificate["rows"]:
            return certificate
        before, after = counts(certificate), counts({"rows": rows})
        earlier = certificate.get("forgotten", dict.fromkeys(before, 0))
        gone = {name: earlier[name] + before[name] - after[name] for name in before}
        return certificate | {"rows": rows, "forgotten": gone}

    def from_report(self, report: Record) -> Record:
        gone = [row for row in report["rows"] if text_of(row) in self]
        found = report | {"rows": self._kept(report["rows"])}
        if "flipped" in (effects := report["side_effects"] or {}):
            flipped = [row for row in effects["flipped"] if row["text"] not in self]
            found["side_effects"] = effects | {"flipped": flipped}
        if not gone:
            return found
        # A sentence names a row by its place, and a variant by its row's place.
        names = [re.escape(display.quoted(text_of(row))) for row in gone]
        names += [rf"{re.escape(row['where'])}(?!\d)" for row in gone]
        return dict(_without(found, re.compile("|".join(dict.fromkeys(names)))))

    def _has_words(self, words: str) -> bool:
        matches = {
            key for key in self._where if any(f" {_plain(words)} " in f" {part} " for part in key)
        }
        self._found |= matches
        return bool(matches)

    def from_hardening(self, value: Any, key: str = "") -> Any:
        """A hardening's record of any format, or the part of it that is under `key`.

        It has none of the rows that its notices name, so every notice that quotes a row goes.
        """
        if isinstance(value, dict):
            return {name: self.from_hardening(own, name) for name, own in value.items()}
        if not isinstance(value, list):
            return value
        if key == "examples":
            return [own for own in value if own["text"] not in self and own["changed"] not in self]
        if key == "commonest":  # spelling's changes: the words that were, and what they became
            return [change for change in value if not self._has_words(change[0])]
        if key == "notices":
            return [notice for notice in value if not _QUOTATION.search(notice)]
        return [*map(self.from_hardening, value)]


def _without(value: Any, names: re.Pattern[str], key: str = "") -> Any:
    if isinstance(value, dict):
        return {name: _without(own, names, name) for name, own in value.items()}
    if isinstance(value, list) and key in _LISTS:
        return [sentence for sentence in value if not names.search(sentence)]
    if key == "worst" and value and names.search(value):  # another row's variant, with that text
        return "that was forgotten"
    return [_without(own, names) for own in value] if isinstance(value, list) else value
