"""Running only the rows that can be near their margins.

It only steers a solve. The check that certifies runs every row in the model's own precision.
"""

from collections.abc import Callable
from typing import NamedTuple

import torch
from torch import Tensor

from imkern.tools.warp.linearise.edit import Edit

_NEAREST = 32  # this many rows always run, which shows how far the guesses err
_SAFETY = 2  # no other guess is taken to err by more than this many times as much


class Screened(NamedTuple):
    gaps: Tensor
    doubt: Tensor  # how far each row's may be off: 0 if it ran


def screened(guess: Tensor, least: Tensor, measure: Callable[[Tensor], Tensor]) -> Screened:
    """Measures the rows whose gaps may be under `least`, the nearest first.

    The others keep their `guess`. `measure` takes indices into these rows.
    """
    gaps, guessed, reach = guess.clone(), guess.amin(1), 0.0
    slack = (guessed - least).where(guessed.isfinite(), -torch.inf)
    order, done = slack.argsort(stable=True), 0
    count = len(order) if len(order) <= 2 * _NEAREST else _NEAREST + int((slack <= 0).sum())
    while done < min(count, len(order)):
        part = order[done:count]
        gaps[part] = measure(part)
        errors = (gaps[part].amin(1) - guessed[part]).abs().nan_to_num(torch.inf)
        reach = max(reach, _SAFETY * float(errors.where(guessed[part].isfinite(), 0).max()))
        done, count = count, int((slack <= reach).sum())
    return Screened(gaps, torch.full_like(slack, reach).index_fill(0, order[:done], 0))


def gaps_above(edit: Edit, rows: Tensor, labels: Tensor, least: Tensor) -> Tensor:
    """As `edit.gaps`, but only roughly for a row whose gaps are all well above its `least`."""
    if not (edit.screens and edit.rough_dtype) or len(rows) <= 2 * _NEAREST:
        return edit.gaps(rows, labels)
    with edit.roughly():
        rough = edit.gaps(rows, labels)
    return screened(rough, least, lambda part: edit.gaps(rows[part], labels[part])).gaps
