"""Intervals and tests."""

import math
from collections.abc import Sequence

from scipy import stats

_Z = 1.959964  # for 95%


def wilson(right: int, rows: int) -> tuple[float, float]:
    """Wilson's 95% interval for an accuracy."""
    spread = _Z * math.sqrt(right * (rows - right) / rows + _Z**2 / 4)
    low, high = ((right + _Z**2 / 2 + side) / (rows + _Z**2) for side in (-spread, spread))
    return max(low, 0.0), min(high, 1.0)


def mcnemar(only_first: int, only_second: int) -> float:
    """The exact two-sided p-value, from the rows that just one of two models gets right."""
    tail = stats.binom.cdf(min(only_first, only_second), only_first + only_second, 0.5)
    return min(1.0, 2 * float(tail))


def paired_change(only_first: int, only_second: int, rows: int) -> tuple[float, float]:
    """Agresti and Min's 95% interval for the second model's accuracy less the first's."""
    lost, gained, total = only_first + 0.5, only_second + 0.5, rows + 2
    spread = _Z * math.sqrt(lost + gained - (gained - lost) ** 2 / total)
    return max((gained - lost - spread) / total, -1.0), min((gained - lost + spread) / total, 1.0)


def mean_interval(values: Sequence[float]) -> tuple[float, float | None]:
    """A mean, and half the width of Student's 95% interval for it. One value has none."""
    mean, count = math.fsum(values) / len(values), len(values)
    if count < 2:
        return mean, None
    return mean, float(stats.t.ppf(0.975, count - 1) * stats.sem(values))
