"""What a repair is asked to do: its options and its rows, read and checked."""

import math
from dataclasses import dataclass
from numbers import Real

from imkern.errors import ImkernError
from imkern.on_transformers.live import LiveClassifier
from imkern.runtime import backends
from imkern.runtime.certificates.certificate import Certificate, certified_requirements
from imkern.runtime.certificates.requirements import Requirement, check_readable, requirements_of
from imkern.runtime.data.columns import Columns
from imkern.runtime.data.rows import Row, read_rows
from imkern.runtime.engine import check_precision
from imkern.tools.costs import check_max_cost

MAX_REPAIR_ROWS, MAX_ROWS = 5_000, 200_000
REMAIN_MARGIN = 0.3
AUTO = "auto"  # in the place of a layer's name
METRICS, PREPROCESSING = ("whitened", "plain"), ("auto", "always", "never")


@dataclass(frozen=True)
class Options:
    """As in `imkern.repair`."""

    layer: str | None = None
    margin: float = 1.0
    remain_margin: float | None = None
    rank: int | None = None
    metric: str = "whitened"
    preprocess: str = "auto"
    allow_partial: bool = False
    backend: str = "auto"
    precision: str | None = None
    max_cost: float | None = None

    @property
    def least_remain_gap(self) -> float:
        """The margin that remain rows are certified at."""
        return REMAIN_MARGIN if self.remain_margin is None else self.remain_margin

    def __post_init__(self) -> None:
        check_max_cost(self.max_cost)
        if not isinstance(self.layer, str | None):
            raise ImkernError(f"layer={self.layer!r} must be a Linear's dotted name, or {AUTO!r}.")
        for name, value in ("margin", self.margin), ("remain_margin", self.least_remain_gap):
            if not isinstance(value, Real) or not 0 <= float(value) < math.inf:
                raise ImkernError(f"{name}={value!r} must be a finite number, 0 or more.")
        if self.rank is not None and (not isinstance(self.rank, int) or self.rank < 1):
            raise ImkernError(f"rank={self.rank!r} must be None, or a whole number from 1 up.")
        for name, choices in (("metric", METRICS), ("preprocess", PREPROCESSING)):
            if getattr(self, name) not in choices:
                raise ImkernError(f"{name}={getattr(self, name)!r} must be one of {choices}.")
        check_precision(self.precision)
        backends.check_name(self.backend)


def read_role(
    classifier: LiveClassifier, source: object, role: str, margin: float, columns: Columns | None
) -> list[Requirement]:
    """`role` is "repair", "remain" or "holdout". `source` may be rows that were read already."""
    head = classifier.head
    if isinstance(source, list) and source and isinstance(source[0], Row):
        rows = source
    else:
        rows = read_rows(
            source,
            head.reading(columns),
            most=MAX_REPAIR_ROWS if role == "repair" else MAX_ROWS,
            name=role,
            labels="optional" if role == "remain" else "needed",
            empty=role == "remain" and isinstance(source, list | tuple),
        )
    if (count := sum(head.places(row.text) for row in rows)) > MAX_ROWS:
        raise ImkernError(
            f"The {role} rows have {count:,} {head.unit} in all, which is past the limit of "
            f"{MAX_ROWS:,}. Pass fewer."
        )
    found = requirements_of(rows, role, float(margin), classifier)
    if rows and not found:
        raise ImkernError(f"No word of the {role} rows has a tag.")
    return found


def read_requirements(
    classifier: LiveClassifier,
    repair: object,
    remain: object,
    options: Options,
    columns: Columns | None = None,
    earlier: Certificate | None = None,
) -> list[Requirement]:
    """With no rows to repair, the `earlier` rows are only made to hold again."""
    given = []
    if repair is not None and not (earlier and isinstance(repair, list | tuple) and not repair):
        given = read_role(classifier, repair, "repair", options.margin, columns)
        check_readable(given, classifier)
    elif not earlier:
        raise ImkernError(
            "No rows to repair were given, and this model has no earlier repair whose rows could "
            "be certified again. Give the rows to get right: --repair, or repair= in Python."
        )
    if remain is not None:
        given += read_role(classifier, remain, "remain", options.least_remain_gap, columns)
    return given + (certified_requirements(earlier) if earlier else [])
