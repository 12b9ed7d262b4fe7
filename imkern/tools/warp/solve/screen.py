"""Finding in 16 bits the rows that are well clear of their margins, so that only the others run.

It only steers a solve. The check that certifies runs every row in the model's own precision.
"""

import torch
from torch import Tensor

from imkern.tools.warp.linearise.edit import Edit

_NEAREST = 64  # this many rows always run, which shows how far the screen errs
_CLEAR = 0.25  # above its aim. The screen is given up if it errs by a quarter of that.


def screened_gaps(edit: Edit, rows: Tensor, labels: Tensor, aim: Tensor) -> Tensor:
    """As `edit.gaps`, but only roughly for a row whose gaps are all well above its `aim`."""
    if edit.screen is None or len(rows) <= 2 * _NEAREST:
        return edit.gaps(rows, labels)
    # A cached cast would outlive the next change of the weight.
    with torch.autocast(edit.weight.device.type, edit.screen, cache_enabled=False):
        gaps = edit.gaps(rows, labels)
    rough = gaps.amin(1)
    slack = (rough - aim).where(rough.isfinite(), -torch.inf)
    near = slack.argsort(stable=True)[: max(_NEAREST, int((slack <= _CLEAR).sum()))]
    gaps[near] = edit.gaps(rows[near], labels[near])
    if ((gaps.amin(1) - rough).abs() > _CLEAR / 4).logical_and(rough.isfinite()).any():
        edit.screen = None
        return edit.gaps(rows, labels)
    return gaps
