"""A flagged class: one that a filter must catch, wherever in a text it hides."""

import math
from collections.abc import Mapping
from dataclasses import dataclass
from typing import Any, Self

import numpy

from imkern.errors import ImkernError
from imkern.runtime.storage.formats import check_format

KEY, FORMAT = "imkern_flag", 2  # in a model's config, beside the label's entry in `thresholds`
_SHORTEST_WINDOW = 4


@dataclass(frozen=True)
class Flag:
    """A text's score is the label's logit less the largest other, in its highest window.

    Attributes:
        label: The class.
        window: In tokens, special ones included. None reads a text once, up to the length limit.
        corrections: What is taken off the score of a text with 2, 4, 8, ... windows, since the
            highest of many honest windows is higher than one.
        as_written: Whether a text that spelling changes is also scored as it was written, and gets
            the higher score. Format 1 does not do that.
    """

    label: str
    window: int | None = None
    corrections: tuple[float, ...] = ()
    as_written: bool = True

    def record(self) -> dict[str, Any]:
        fields = {"label": self.label, "window": self.window, "corrections": [*self.corrections]}
        return {"format": FORMAT if self.as_written else 1, **fields}

    @classmethod
    def from_record(cls, record: object) -> Self:
        fields, what = record if isinstance(record, Mapping) else {}, f"The config's {KEY}"
        version = check_format(fields.get("format"), FORMAT, what)
        label, window, each = map(fields.get, ("label", "window", "corrections"))
        if not (
            isinstance(label, str)
            and (type(window) is int and window >= _SHORTEST_WINDOW)
            and isinstance(each, list)
            and all(isinstance(step, int | float) and 0 <= step < math.inf for step in each)
        ):
            raise ImkernError(f"{what} is damaged: it needs a label, a window and corrections.")
        return cls(label, window, tuple(each), as_written=version > 1)

    def correction(self, windows: int) -> float:
        known = (0, *self.corrections)
        return float(numpy.interp(math.log2(windows), range(len(known)), known))


def threshold_for(honest: Any, false_positives: float) -> float:
    """The lowest score that new honest texts pass no more often than `false_positives`, on average.

    With too few `honest` scores for that, it is just above the highest.
    """
    ranked = numpy.sort(honest)[::-1]
    return float(ranked[max(int(false_positives * (len(ranked) + 1)), 1) - 1]) + 1e-3
