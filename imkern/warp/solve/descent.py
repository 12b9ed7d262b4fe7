"""A first-order start for an edit in the head, when many rows are short of their margins.

There a QP's step is long and its linearisation poor, and a gradient costs two matrix products. So
L-BFGS takes a few steps on the augmented Lagrangian of the real problem, in each turn:

    decay ‖B‖² / 2 + Σ (aim + push − gap)₊² / 2

Then the pushes take up what is still short, and the decay falls. It keeps each turn's step short,
without which a tanh saturates and the rows behind it lose their gradient.
"""

from collections.abc import Callable
from typing import NamedTuple

import torch
from torch import Tensor

from imkern.kernels.contract import state_dtype
from imkern.warp.linearise.submodel import Submodel, view_gaps
from imkern.warp.solve.metric import Metric
from imkern.warp.solve.patience import Patience

_STEPS, _TURNS = 10, 40
_FALL = 0.3  # of the decay, in each turn
_ABOVE = 0.1  # each target, so that a gap need only come near its aim
_NEAR = 0.5  # a row this close to its aim joins the working set, and stays
_CURVATURE = 0.1  # the share of a gap's curvature that one output of the Linear is taken to have


class Descent(NamedTuple):
    weight: Tensor  # before rounding
    steps: int
    reach: float  # the α that a shortfall of 1 had come to be worth


def descend(
    submodel: Submodel,
    metric: Metric,
    rows: Tensor,
    labels: Tensor,
    target: Tensor,
    report: Callable[[int], object],
) -> Descent:
    """Leaves its best weight in the submodel."""
    weight = submodel.weight
    kept = start = weight.to(state_dtype(weight.dtype), copy=True)
    b = start.new_zeros(len(start if metric.left is None else metric.left), start.shape[1])
    gaps, aim = submodel.gaps(rows, labels), target + _ABOVE
    push, working = torch.zeros_like(gaps), torch.zeros(len(rows), dtype=torch.bool)
    decay, least, steps, patience = None, torch.inf, 0, Patience(5, 0.9)
    while steps < _TURNS * _STEPS and patience:
        working |= (gaps < aim + _NEAR).any(1)
        weight.copy_(start)
        turn = _Turn(submodel, metric, rows[working], labels[working], (aim + push)[working])
        moment, count = turn.moment(b)
        decay = decay or float(moment.trace()) / max(count, 1)  # the mean ‖G‖²
        if not 0 < decay < torch.inf:
            break
        b, steps = turn.minimum(b, decay, moment), steps + _STEPS
        weight.copy_(moved := start + metric.back(b))
        gaps = submodel.gaps(rows, labels)
        push, decay = _FALL * (push + aim - gaps).clamp(0), _FALL * decay
        report(short := int((gaps < target).any(1).sum()))
        patience.note(left := float((target - gaps).clamp(0).sum()))
        if left < least:
            kept, least = moved, left
        if not short:
            break
    weight.copy_(kept)
    return Descent(kept, steps, 1 / decay if steps and decay else 0)


class _Turn:
    """The working set's shortfalls, at the submodel's present weight plus the change of a B."""

    def __init__(
        self, submodel: Submodel, metric: Metric, rows: Tensor, labels: Tensor, aim: Tensor
    ) -> None:
        inputs = submodel.head_inputs(rows)
        self._base, z = submodel.edited(inputs), inputs.to(state_dtype(inputs.dtype))
        self._z = z if metric.right is None else z @ metric.right.T
        self._submodel, self._rows, self._left = submodel, rows, metric.left
        self._labels, self._aim = labels.to(z.device), aim.to(z)

    def _pulled(self, b: Tensor, squared: bool) -> tuple[float, Tensor, Tensor]:
        """Σ short² / 2 or Σ short, and the (e, z) of its gradient in B, for the rows that count."""
        change = b if self._left is None else self._left.T @ b
        with torch.enable_grad():
            outputs = (self._base + self._z @ change.T).requires_grad_()
            logits = self._submodel.above(outputs.to(self._base.dtype), self._rows)
            short = (self._aim - view_gaps(logits, self._labels)).relu()
            total = short.square().sum() / 2 if squared else short.sum()
            (e,) = torch.autograd.grad(total, outputs)
        active = short.detach().any(1)
        return float(total.detach()), e[active].flatten(0, -2), self._z[active].flatten(0, -2)

    def moment(self, b: Tensor) -> tuple[Tensor, int]:
        """Σ ‖e‖² z zᵀ over the terms of the rows that are short, and their number."""
        _, e, z = self._pulled(b, squared=False)
        scaled = (z * (e if self._left is None else e @ self._left.T).norm(dim=1)[:, None]).double()
        return scaled.T @ scaled, len(z)

    def minimum(self, b: Tensor, decay: float, moment: Tensor) -> Tensor:
        """L-BFGS works on X = B Q, where Q Qᵀ stands for the Hessian, which is ill-conditioned."""
        identity = torch.eye(len(moment)).to(moment)
        ridge = decay + 1e-12 * float(moment.trace())
        root = torch.linalg.cholesky(_CURVATURE * moment + ridge * identity)
        inverse = torch.linalg.solve_triangular(root, identity, upper=False).to(b)
        x = (b @ root.to(b)).contiguous()

        def loss() -> float:
            total, e, z = self._pulled(now := x @ inverse, squared=True)
            grad = e.T @ z if self._left is None else self._left @ (e.T @ z)
            x.grad = (grad + decay * now) @ inverse.T
            return total + decay * float(now.square().sum()) / 2

        torch.optim.LBFGS(
            [x], max_iter=_STEPS, max_eval=2 * _STEPS, line_search_fn="strong_wolfe"
        ).step(loss)
        return torch.as_tensor(x @ inverse)
