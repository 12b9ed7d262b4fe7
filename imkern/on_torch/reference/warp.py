"""WARP as published: a low-rank primal QP over all rows, with a backward pass for each row."""

from collections.abc import Callable

import numpy as np
import osqp
import torch
from scipy import sparse
from torch import Tensor

_RHO, _LAMBDA = 2.0, 50.0
_CLOSE = 1e-2  # it aims at the margins themselves, and reaches them only in the limit


def gap_of(logits: Tensor, label: int) -> Tensor:
    """For one row's logits."""
    return logits[label] - torch.cat([logits[:label], logits[label + 1 :]]).max()


def gap_jacobian(logits: Tensor, label: int, weight: Tensor) -> Tensor:
    return torch.autograd.grad(gap_of(logits, label), weight)[0]


@torch.enable_grad()
def published_repair(
    logits_of: Callable[[int], Tensor],
    weight: Tensor,
    labels: list[int],
    repairs: int,
    margin: float = 1.0,
    remain_margin: float = 0.3,
    rank: int = 2,
    max_rounds: int = 300,
) -> int:
    """Changes `weight` by U B, and returns the rounds taken. The first `repairs` rows get a slack.

    `logits_of(i)` computes row i's logits from `weight`.
    """
    targets = np.where(np.arange(len(labels)) < repairs, margin, remain_margin)
    for rounds in range(max_rounds):
        basis = torch.linalg.svd(weight.detach(), full_matrices=False).U[:, :rank]
        gaps, rows = [], []
        for i, label in enumerate(labels):
            logits = logits_of(i)
            gaps.append(gap_of(logits, label).item())
            rows.append((basis.T @ gap_jacobian(logits, label, weight)).flatten())
        if (np.array(gaps) >= targets - _CLOSE).all():
            return rounds
        b = solve_primal(torch.stack(rows).cpu().double().numpy(), targets - gaps, repairs)
        with torch.no_grad():
            weight += basis @ torch.from_numpy(b).to(weight).view(rank, -1)
    return max_rounds


def solve_primal(
    jacobians: np.ndarray, shortfall: np.ndarray, repairs: int, **settings: float
) -> np.ndarray:
    """The b that minimises ρ/2 ‖b‖² + λ Σ ξ, with ⟨G, b⟩ + ξ ≥ shortfall and ξ ≥ 0."""
    count, size = jacobians.shape
    slack = sparse.eye(count, repairs)
    solver = osqp.OSQP()
    solver.setup(
        sparse.csc_matrix(sparse.diags(np.r_[np.full(size, _RHO), np.zeros(repairs)])),
        np.r_[np.zeros(size), np.full(repairs, _LAMBDA)],
        sparse.csc_matrix(sparse.bmat([[jacobians, slack], [None, sparse.eye(repairs)]])),
        np.r_[shortfall, np.zeros(repairs)],
        np.full(count + repairs, np.inf),
        verbose=False,
        **settings,
    )
    return np.asarray(solver.solve(raise_error=False).x[:size])
