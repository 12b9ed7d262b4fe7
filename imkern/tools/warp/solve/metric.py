"""The norm of a change, given by coordinates in which it is the Frobenius norm."""

from collections.abc import Iterable
from dataclasses import dataclass, replace
from typing import Self

import torch
from torch import Tensor

from imkern.runtime.contract import state_dtype
from imkern.tools.warp.linearise.factors import Factors

INPUT_RIDGE, OUTPUT_RIDGE = 0.05, 20.0  # relative to a moment's mean diagonal


@dataclass(frozen=True)
class Metric:
    """ΔW = leftᵀ · B · right, and the QP minimises ‖B‖². None stands for the identity."""

    left: Tensor | None = None  # [rank, out]
    right: Tensor | None = None  # [in, in]

    @classmethod
    def of(cls, weight: Tensor, rank: int | None, typical: Iterable[Factors]) -> Self:
        """Given the Jacobians of `typical` rows, ‖B‖² estimates how far ΔW moves such rows' gaps.

        That is the Kronecker-factored second moment of G: of e on the left, and of v on the right.
        """
        ee: Tensor | float = 0.0
        vv: Tensor | float = 0.0
        for factors in typical:
            if factors.segments.tokens:
                e, v = factors.e, factors.v * factors.e.norm(dim=1, keepdim=True)
                ee, vv = ee + factors.outer_sum(e, e), vv + factors.outer_sum(v, v)
        if rank is None:
            left = _whitener(ee, OUTPUT_RIDGE)
        else:
            wide = weight.to(state_dtype(weight.dtype))
            left = torch.linalg.svd(wide, full_matrices=False).U[:, :rank].T.contiguous()
        return cls(left, _whitener(vv, INPUT_RIDGE))

    def into(self, factors: Factors) -> Factors:
        """The Jacobians with respect to B."""
        if self.left is not None:
            count, (rank, out) = len(factors), self.left.shape
            if rank < out and count * rank < factors.segments.tokens:  # Uᵀ G has fewer terms
                v = factors.project(self.left.T).flatten(0, 1)
                e = torch.eye(rank).to(v).repeat(count, 1)
                owner = torch.arange(len(v), device=v.device) // rank
                factors = Factors.gather(e, v, owner, count, factors.kernels)
            else:
                factors = replace(factors, e=factors.times(factors.e, self.left))
        if self.right is not None:
            factors = replace(factors, v=factors.times(factors.v, self.right))
        return factors

    def change(self, factors: Factors, alpha: Tensor) -> Tensor:
        """ΔW for B = Σ α G. A few terms are cheaper to map back than their sum is."""
        e, v = factors.e, factors.v
        if len(e) < min(e.shape[1], v.shape[1]):
            e, v = _times(e, self.left), _times(v, self.right)
            return replace(factors, e=e, v=v).combine(alpha)
        return self.back(factors.combine(alpha))

    def back(self, b: Tensor) -> Tensor:
        """ΔW for B."""
        return _times(_times(b, self.right).T, self.left).T.contiguous()


def _times(rows: Tensor, matrix: Tensor | None) -> Tensor:
    return rows if matrix is None else rows @ matrix


def _whitener(moment: Tensor | float, ridge: float) -> Tensor | None:
    """L⁻¹, where L Lᵀ is the moment plus its ridge, scaled to a mean diagonal of 1."""
    if not isinstance(moment, Tensor) or not (scale := float(moment.diagonal().mean())) > 0:
        return None
    identity = torch.eye(len(moment), dtype=moment.dtype, device=moment.device)
    root = torch.linalg.cholesky((moment / scale + ridge * identity) / (1 + ridge))
    return torch.as_tensor(torch.linalg.solve_triangular(root, identity, upper=False)).contiguous()
