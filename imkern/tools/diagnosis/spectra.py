"""Extreme eigenvalues of one operator for each sequence, by Lanczos's method."""

import torch
from torch import Tensor

from imkern.errors import ImkernError
from imkern.runtime.solvers.equation import Operator
from imkern.tools.diagnosis.probe import Activations

STEPS = 12


def largest_eigenvalues(symmetric: Operator, at: Activations, steps: int = STEPS) -> Tensor:
    """One for each sequence. They approach the true ones from below."""
    generator = torch.Generator().manual_seed(0)
    q = torch.randn(at.x.shape, generator=generator).to(at.x)
    q, previous = at.scaled(q, 1 / at.norms(q)), torch.zeros_like(q)
    diagonal, beside = [], [q.new_zeros(at.sequences.count)]
    for _ in range(steps):
        w = symmetric(q)
        diagonal.append(at.dots(w, q))
        w = w - at.scaled(q, diagonal[-1]) - at.scaled(previous, beside[-1])
        beside.append(at.norms(w))
        previous, q = q, at.scaled(w, 1 / beside[-1].clamp_min(1e-30))
    lower = torch.stack(diagonal, 1).diag_embed() + torch.stack(beside[1:-1], 1).diag_embed(-1)
    if not lower.isfinite().all():
        raise ImkernError("A layer overflows: the step size is too large, or a weight is damaged.")
    return torch.as_tensor(torch.linalg.eigvalsh(lower.double()))[:, -1]


def spectrum(
    forwards: Operator, backwards: Operator, at: Activations, steps: int = STEPS
) -> dict[str, float]:
    """Of the J whose products are given, in the worst sequence."""

    def normal(v: Tensor) -> Tensor:
        w = v - forwards(v)
        return w - backwards(w)

    def largest(symmetric: Operator) -> float:
        return float(largest_eigenvalues(symmetric, at, steps).max())

    squared = largest(normal)
    return {
        "sigma": squared**0.5,  # of I - J
        "stable_lr": 1 / squared,
        "lipschitz": max(largest(lambda v: backwards(forwards(v))), 0) ** 0.5,
        "growth_rate": largest(lambda v: (forwards(v) + backwards(v)) / 2),
    }
