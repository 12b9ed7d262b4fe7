"""A GPU back end's kernels for the operations of a fused plan. See `engine.fusion`.

Those that end in `_into` take the operands and then the results, which the plan has typed. There
is no dropout, and a cotangent's skip and branch are one tensor.
"""

from functools import partial
from types import SimpleNamespace
from typing import Any

import torch
from torch import Tensor

from imkern.on_torch.kernels.triton.embeddings import embed
from imkern.on_torch.kernels.triton.inference_attention import chosen_attention
from imkern.on_torch.kernels.triton.inference_product import InferenceProduct, slope
from imkern.on_torch.kernels.triton.norm import norm_into, norm_vjp_into, residual_into
from imkern.on_torch.kernels.triton.step import (
    bare_residual_into,
    explicit_step_into,
    slope_into,
    update_into,
)
from imkern.runtime.contract import (
    Branches,
    Choose,
    DeferredNorm,
    DualPrecision,
    Field,
    History,
    Kernels,
    Norm,
    Normed,
    Residual,
    Sequences,
)

_ROW_KERNELS = (norm_into, norm_vjp_into, residual_into, bare_residual_into, explicit_step_into)
TRITON_ROWS = SimpleNamespace(**{f.__name__: f for f in (*_ROW_KERNELS, slope_into, update_into)})


class InferenceKernels:
    """`rows` has functions like those of `TRITON_ROWS`, and `kernels` is the whole back end.

    Without `choose`, each operation takes its first candidate.
    """

    def __init__(self, kernels: Kernels, rows: Any, choose: Choose | None) -> None:
        self._rows, self.embed_norm, self.update_into = rows, embed, rows.update_into
        self.slope = partial(slope, into=rows.slope_into)
        self.product = partial(InferenceProduct, kernels=kernels, slope=self.slope, choose=choose)
        self.attention = partial(chosen_attention, choose=choose)

    def add_norm_into(self, s: Branches, norm: Norm, y: DualPrecision, normed: Normed) -> None:
        (stored,) = {*y} - {None}
        self._rows.norm_into(*s, norm, normed, None, stored)

    def pre_norm_into(
        self, skip: Tensor, branch: Tensor | None, norm: Norm, operand: torch.dtype,
        y: Branches, normed: Normed,
    ) -> None:  # fmt: skip
        total = None if branch is None else y.skip
        self._rows.norm_into(skip, branch, norm, normed, total, y.branch)

    def residual_into(
        self, s: Branches, h: Tensor, x: Tensor, norm: Norm, field: Field,
        residual: Residual, normed: Normed, ds: Branches,
    ) -> None:  # fmt: skip
        self._rows.residual_into(DeferredNorm(*s, norm), h, x, field, residual, ds.skip)

    def bare_residual_into(
        self, y: Tensor, h: Tensor, x: Tensor, field: Field, operand: torch.dtype,
        residual: Residual, r: Tensor,
    ) -> None:  # fmt: skip
        self._rows.bare_residual_into(y, h, x, field, residual)

    def add_norm_vjp_into(
        self, normed: Normed, dy: Tensor, norm: Norm, operand: torch.dtype, ds: Branches
    ) -> None:
        self._rows.norm_vjp_into(normed, dy, None, norm, ds.skip)

    def pre_norm_vjp_into(self, normed: Normed, dy: Branches, norm: Norm, ds: Branches) -> None:
        self._rows.norm_vjp_into(normed, dy.branch, dy.skip, norm, ds.skip)

    def explicit_step_into(
        self, y: Tensor | DeferredNorm, x: Tensor, field: Field, operand: torch.dtype,
        after: DualPrecision,
    ) -> None:  # fmt: skip
        self._rows.explicit_step_into(y, x, field, after)

    def history_into(self, like: Tensor, sequences: Sequences, history: History) -> None:
        """It only takes room."""
