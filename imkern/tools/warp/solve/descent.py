"""A first-order start for an edit in the head, when many rows are short of their margins.

With so many, a QP's step is too long for its linearisation, while a gradient costs only two matrix
products. So each turn takes a few L-BFGS steps on the augmented Lagrangian of the real problem:

    decay ‖B‖² / 2 + Σ (aim + multiplier − gap)₊² / 2

After a turn, each multiplier grows by its remaining shortfall, and the decay falls. The decay keeps
a turn's step short. Without it a tanh saturates, and the rows that depend on it lose all gradient.
"""

import torch
from torch import Tensor

from imkern.runtime.contract import state_dtype
from imkern.tools.warp.linearise.edit import view_gaps
from imkern.tools.warp.linearise.head_edit import HeadEdit
from imkern.tools.warp.problem import Targets
from imkern.tools.warp.progress import Progress
from imkern.tools.warp.solve.metric import Metric
from imkern.tools.warp.solve.patience import Patience

_STEPS, _TURNS = 10, 40
_FALL = 0.3  # each turn multiplies the decay by this
_ABOVE = 0.1  # the aim is this far above the goal, so a gap need only come near it
_NEAR = 0.5  # a row this close to its aim joins the working set, and stays
_CURVATURE = 0.1  # the share of a gap's curvature that one output of the Linear is taken to have


def descend(
    edit: HeadEdit, metric: Metric, targets: Targets, goal: Tensor, progress: Progress
) -> tuple[Tensor, int, float]:
    """Raises the gaps towards `goal`, and leaves its best weight in the edit.

    Returns that weight before rounding, the number of steps, and 1 / decay as a cap for the QP.
    """
    weight, rows, labels = edit.weight, targets.rows, targets.labels
    kept = start = weight.to(state_dtype(weight.dtype), copy=True)
    b = start.new_zeros(len(start if metric.left is None else metric.left), start.shape[1])
    gaps, aim = edit.gaps(rows, labels), goal + _ABOVE
    multipliers, working = torch.zeros_like(gaps), torch.zeros(len(rows), dtype=torch.bool)
    decay, least, steps, patience = None, torch.inf, 0, Patience(5, 0.9)
    while steps < _TURNS * _STEPS and not patience.stalled:
        working |= (gaps < aim + _NEAR).any(1)
        weight.copy_(start)
        turn = _Subproblem(edit, metric, targets.only(working), (aim + multipliers)[working])
        moment, count = turn.moment(b)
        decay = decay or float(moment.trace()) / max(count, 1)  # the mean ‖G‖²
        if not 0 < decay < torch.inf:
            break
        b, steps = turn.minimum(b, decay, moment), steps + _STEPS
        weight.copy_(moved := start + metric.back(b))
        gaps = edit.gaps(rows, labels)
        multipliers, decay = _FALL * (multipliers + aim - gaps).clamp(0), _FALL * decay
        progress.unmet(short := int((gaps < goal).any(1).sum()))
        patience.record(left := float((goal - gaps).clamp(0).sum()))
        if left < least:
            kept, least = moved, left
        if not short:
            break
    weight.copy_(kept)
    return kept, steps, (1 / decay if steps and decay else 0)


class _Subproblem:
    """One turn's loss on the working set, as a function of B, from the edit's weight."""

    def __init__(self, edit: HeadEdit, metric: Metric, working: Targets, aim: Tensor) -> None:
        inputs = edit.inputs(working.rows)
        self._base, z = edit.linear(inputs), inputs.to(state_dtype(inputs.dtype))
        self._z = z if metric.right is None else z @ metric.right.T
        self._edit, self._rows, self._left = edit, working.rows, metric.left
        self._labels, self._aim = working.labels.to(z.device), aim.to(z)

    def _shortfall(self, b: Tensor, squared: bool) -> tuple[float, Tensor, Tensor]:
        """Σ short² / 2 or Σ short, and the factors (e, z) of its gradient, for the short rows."""
        change = b if self._left is None else self._left.T @ b
        with torch.enable_grad():
            outputs = (self._base + self._z @ change.T).requires_grad_()
            logits = self._edit.above(outputs.to(self._base.dtype), self._rows)
            short = (self._aim - view_gaps(logits, self._labels)).relu()
            total = short.square().sum() / 2 if squared else short.sum()
            (e,) = torch.autograd.grad(total, outputs)
        active = e.flatten(1).any(1)
        return float(total.detach()), e[active].flatten(0, -2), self._z[active].flatten(0, -2)

    def moment(self, b: Tensor) -> tuple[Tensor, int]:
        """Σ ‖e‖² z zᵀ over the terms of the rows that are short, and their number."""
        _, e, z = self._shortfall(b, squared=False)
        scaled = (z * (e if self._left is None else e @ self._left.T).norm(dim=1)[:, None]).double()
        return scaled.T @ scaled, len(z)

    def minimum(self, b: Tensor, decay: float, moment: Tensor) -> Tensor:
        """The Hessian is ill-conditioned, so L-BFGS works on X = B Q, where Q Qᵀ estimates it."""
        identity = torch.eye(len(moment)).to(moment)
        ridge = decay + 1e-12 * float(moment.trace())
        root = torch.linalg.cholesky(_CURVATURE * moment + ridge * identity)
        inverse = torch.linalg.solve_triangular(root, identity, upper=False).to(b)
        x = (b @ root.to(b)).contiguous()

        def loss() -> float:
            total, e, z = self._shortfall(now := x @ inverse, squared=True)
            grad = e.T @ z if self._left is None else self._left @ (e.T @ z)
            x.grad = (grad + decay * now) @ inverse.T
            return total + decay * float(now.square().sum()) / 2

        torch.optim.LBFGS(
            [x], max_iter=_STEPS, max_eval=2 * _STEPS, line_search_fn="strong_wolfe"
        ).step(loss)
        return torch.as_tensor(x @ inverse)
