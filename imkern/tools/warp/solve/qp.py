"""The dual QP, on a working set of constraints.

    minimise αᵀ K α / 2 − bᵀ α   with 0 ≤ α ≤ cap;   then B = Σ α G

K is the Gram matrix and b each gap's shortfall. α is sparse, so K is needed only where it is not 0.
"""

from typing import NamedTuple

import torch
from torch import Tensor

from imkern.tools.warp.linearise.factors import Factors
from imkern.tools.warp.solve import box
from imkern.tools.warp.solve.metric import Metric

_RIDGE = 1e-6  # added to K's unit diagonal, since K is rounded and may be singular
_ADDED = 256  # constraints that join the working set in one pass
_MAX_PASSES = 50
_MAX_GROWTH = 1024  # of the active set in one QP. K is dense, so a solve's time is cubic in it


class Step(NamedTuple):
    change: Tensor  # of the weight
    alpha: Tensor  # fp64, on the CPU


def solve_box(gram: Tensor, shortfall: Tensor, cap: Tensor, start: Tensor) -> Tensor:
    """Each constraint is scaled to ‖G‖ = 1, and the right side to a typical size of 1."""
    norm = gram.diagonal().clamp(0).sqrt()
    live = norm > 1e-12 * float(norm.max())
    alpha = torch.where(shortfall > 0, cap, 0)  # the optimum for a constraint with G = 0
    if not live.any():
        return alpha
    norm, right = norm[live], shortfall[live] / norm[live]
    unit = float(torch.minimum(right.abs(), cap[live] * norm).square().mean().sqrt()) or 1.0
    scaled = gram[live][:, live] / norm / norm[:, None]
    scaled.diagonal().add_(_RIDGE)
    found = box.minimum(scaled, right / unit, cap[live] * norm / unit, start[live] * norm / unit)
    alpha[live] = found * unit / norm
    return alpha


def solve(
    factors: Factors,
    metric: Metric,
    shortfall: Tensor,
    cap: Tensor,
    start: Tensor,
    tolerance: float,
) -> Step:
    """Grows the working set until no other constraint falls short by more than `tolerance`.

    If that takes too many constraints, the step meets only the most violated ones.
    """
    alpha, left, warm = start.clone(), shortfall, int((start > 0).sum())
    change = factors.e.new_zeros(factors.e.shape[1], factors.v.shape[1])
    working, gram = torch.empty(0, dtype=torch.int64), torch.empty(0, 0, dtype=torch.float64)
    whitened = metric.into(factors.take(working))  # only the working set is whitened
    for turn in range(_MAX_PASSES):
        violation = left.index_fill(0, working, -torch.inf)
        if turn == 0:
            violation = violation.masked_fill(start > 0, torch.inf)
        most = _ADDED + (warm if turn == 0 else 0)
        new = violation.topk(min(most, int((violation > tolerance).sum()))).indices
        if not len(new):
            break
        # Inactive constraints are dropped only in the first passes, so that they cannot cycle.
        stay = (alpha[working] > 0) | (turn > 8)
        working, gram = working[stay], gram[stay][:, stay]
        whitened, added = whitened.take(stay.nonzero()[:, 0]), metric.into(factors.take(new))
        corner = added.gram().cpu().double()
        side = whitened.gram(added).cpu().double() if len(working) else corner[:0]
        gram = torch.cat([torch.cat([gram, side], 1), torch.cat([side.T, corner], 1)])
        working, whitened = torch.cat([working, new]), whitened.concatenated(added)
        alpha[working] = solve_box(gram, shortfall[working], cap[working], alpha[working])
        active = alpha[working].nonzero()[:, 0]
        change = metric.change(whitened.take(active), alpha[working[active]])
        if len(working) == len(factors) or len(active) >= warm + _MAX_GROWTH:
            break
        left = shortfall - factors.dots(change).cpu()
    return Step(change, alpha)
