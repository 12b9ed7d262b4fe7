"""Solvers of one QP, whose P has a diagonal of 1 and whose q has a typical size of 1:

    minimise xᵀ P x / 2 − qᵀ x   with 0 ≤ x ≤ upper

P is dense. OSQP factors it as a sparse matrix, which is slow past a few hundred rows, and no sparse
part of it stands for the whole. So a large one goes to LAPACK's dense Cholesky factors.
Whatever a solver returns is only a step, which is judged on the real model.
"""

import numpy as np
import osqp
import torch
from scipy import sparse
from torch import Tensor

from imkern.tools.warp.solve.patience import Patience

_TOLERANCE = 1e-4  # of the gradient
_MOST_FOR_OSQP = 256
_PATIENCE = 3  # pivots that may fail to lower the number of misplaced entries
_MAX_STEPS = 80  # of the interior-point method, which takes about 15 unless constraints conflict
_INSIDE = 0.995  # a step goes this share of the way to the nearest bound


def minimum(p: Tensor, q: Tensor, upper: Tensor, start: Tensor) -> Tensor:
    """All are fp64, on the CPU. An x that is held at its lower bound is exactly 0."""
    if len(q) <= _MOST_FOR_OSQP:
        found: Tensor | None = by_osqp(p, q, upper, start)
    else:
        found = by_pivoting(p, q, upper, start)
    return (by_interior_point(p, q, upper) if found is None else found).nan_to_num()


def by_osqp(p: Tensor, q: Tensor, upper: Tensor, start: Tensor) -> Tensor:
    solver = osqp.OSQP()
    solver.setup(
        sparse.csc_matrix(p.triu().numpy()),
        -q.numpy(),
        sparse.identity(len(q), format="csc"),
        np.zeros(len(q)),
        upper.numpy(),
        eps_abs=_TOLERANCE,
        eps_rel=0.0,
        scaling=0,
        max_iter=4000,
        polishing=False,
        warm_starting=True,
        verbose=False,
    )
    x = start.minimum(upper)
    solver.warm_start(x=x.numpy(), y=(q - p @ x).clamp(max=0).where(x <= 0, 0).numpy())
    result = solver.solve(raise_error=False)
    if result.info.status_val == osqp.SolverStatus.OSQP_SIGINT:  # OSQP catches Ctrl-C itself
        raise KeyboardInterrupt
    x, y = torch.from_numpy(result.x), torch.from_numpy(result.y)
    # A multiplier below 0 says that x is held at its lower bound.
    return x.clamp(0).minimum(upper).masked_fill(y < -x.abs(), 0)


def by_pivoting(p: Tensor, q: Tensor, upper: Tensor, start: Tensor) -> Tensor | None:
    """Guesses which entries are at a bound, solves for the others, and mends all wrong guesses.

    It is exact after a few pivots, or else cycles and returns None, as where constraints conflict.
    """
    capped, patience = start >= upper * (1 - _TOLERANCE), Patience(_PATIENCE, 1)
    free = ~capped & ((start > 0) | (p @ start < q))
    while not patience.stalled:
        x, rows = upper.where(capped, 0), free.nonzero()[:, 0]
        root, failed = torch.linalg.cholesky_ex(p[rows[:, None], rows].T)  # LAPACK's own order
        if failed:
            return None
        x[rows] = _solved(root, (q - p @ x)[rows])
        gradient, over = p @ x - q, x > upper
        misplaced = (x < 0) | over | ~free & (gradient.where(capped, -gradient) > _TOLERANCE)
        if not misplaced.any():
            return x
        patience.record(int(misplaced.sum()))
        free, capped = free ^ misplaced, capped & ~misplaced | over
    return None


def _solved(root: Tensor, right: Tensor) -> Tensor:
    """By the Cholesky factor, which `cholesky_solve` would copy."""
    half = torch.linalg.solve_triangular(root, right[:, None], upper=False)
    return torch.as_tensor(torch.linalg.solve_triangular(root.T, half, upper=True))[:, 0]


def by_interior_point(p: Tensor, q: Tensor, upper: Tensor) -> Tensor:
    """Mehrotra's predictor and corrector.

    The rows of `room` are the distances to the two bounds, and those of `push` their multipliers.
    """
    x = (upper / 2).clamp(max=1)
    room = torch.stack([x, upper - x])
    push = x / room
    for _ in range(_MAX_STEPS):
        gradient = p @ room[0] - q
        if (room[0] - (room[0] - gradient).clamp(0).minimum(upper)).abs().max() < _TOLERANCE / 10:
            break
        root, failed = torch.linalg.cholesky_ex(p + torch.diag((push / room).sum(0)))
        if failed:  # P's rounding has made it indefinite
            p = p + _TOLERANCE / 10 * torch.eye(len(p), dtype=p.dtype)
            continue
        moved, pushed, share = _newton(root, gradient, room, push, torch.zeros_like(room))
        now = (room * push).mean()
        predicted = ((room + share * moved) * (push + share * pushed)).mean()
        aim = now * (predicted / now) ** 3 - moved * pushed
        moved, pushed, share = _newton(root, gradient, room, push, aim)
        room, push = room + share * moved, push + share * pushed
    return room[0].minimum(upper).masked_fill(room[0] < push[0], 0)


def _newton(
    root: Tensor, gradient: Tensor, room: Tensor, push: Tensor, aim: Tensor
) -> tuple[Tensor, Tensor, float]:
    """The steps that take `room` times `push` to `aim`, and the share that keeps both above 0."""
    wanted = aim / room
    step = _solved(root, wanted[0] - wanted[1] - gradient)
    moved = torch.stack([step, -step])
    pushed = wanted - push - push * moved / room
    steepest = float(-torch.minimum(moved / room, pushed / push).min())
    return moved, pushed, 1 / max(steepest / _INSIDE, 1)
