"""Rows that must leave no trace in a certificate or a report."""

import re
from collections.abc import Callable, Iterable, Sequence

from imkern.runtime import display
from imkern.runtime.certificates.certificate import Certificate, Record, counts, text_of
from imkern.runtime.data.columns import Columns
from imkern.runtime.data.rows import read_rows
from imkern.tools.warp.options import MAX_ROWS
from imkern.tools.warp.reports.record import covers

Keeps = dict[str, Callable[..., bool]]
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
        kept, lost = [dict(row) for row in rows if text_of(row) not in self], self.__contains__
        for row in (row for row in kept if row.get("covers")):
            own = [cover for cover in row["covers"] if not any(map(lost, cover["exceptions"]))]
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
        # A sentence names a row by its place, and a variant by its row's place.
        names = [re.escape(display.quoted(text_of(row))) for row in gone]
        names += [rf"{re.escape(row['where'])}(?!\d)" for row in gone]
        named = re.compile("|".join(dict.fromkeys(names)) or "(?!)").search
        keeps: Keeps = dict.fromkeys(_LISTS, lambda sentence: not named(sentence))
        keeps["flipped"] = lambda row: row["text"] not in self
        found = _filtered(report | {"rows": self._kept(report["rows"])}, keeps)
        for cover in covers(found):
            if named(cover.get("worst") or ""):  # another row's variant, with that text
                cover["worst"] = "that was forgotten"
        return found

    def _has_words(self, words: str) -> bool:
        whole = re.compile(rf"(?<!\w){re.escape(_plain(words))}(?!\w)")
        matches = {key for key in self._where if any(map(whole.search, key))}
        self._found |= matches
        return bool(matches)

    def from_hardening(self, record: Record) -> Record:
        """Of any format. It lacks the rows that its notices name, so all that quote a row go."""
        keeps: Keeps = {
            "examples": lambda own: own["text"] not in self and own["changed"] not in self,
            "commonest": lambda change: not self._has_words(change[0]),  # a word, before spelling
            "candidates": lambda word: not self._has_words(word[0]),
            "notices": lambda notice: not _QUOTATION.search(notice),
        }
        return _filtered(record, keeps)


def _filtered(record: Record, keeps: Keeps) -> Record:
    """A copy in which a list, at any depth, has only the entries that its key's test keeps."""

    def copied(value: object, key: str = "") -> object:
        if isinstance(value, list):
            return [*filter(keeps[key], value)] if key in keeps else [*map(copied, value)]
        return _filtered(value, keeps) if isinstance(value, dict) else value

    return {key: copied(value, key) for key, value in record.items()}
