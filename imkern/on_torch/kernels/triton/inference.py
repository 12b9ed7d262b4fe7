"""A GPU back end's kernels for the operations of a fused plan. See `engine.fusion`.

Those that end in `_into` take the operands and then the results, which the plan has typed. There
is no dropout, and a cotangent's skip and branch are one tensor.
"""

from collections.abc import Callable
from functools import partial
from typing import Any

import torch
from torch import Tensor

from imkern.on_torch.kernels.int8 import Quantized
from imkern.on_torch.kernels.triton.chosen_rows import TRITON_ROWS, ChosenRows
from imkern.on_torch.kernels.triton.embeddings import embed
from imkern.on_torch.kernels.triton.inference_attention import (
    chosen_attention,
    chosen_attention_vjp,
)
from imkern.on_torch.kernels.triton.inference_product import (
    InferenceProduct,
    Int8InferenceProduct,
    slope,
)
from imkern.on_torch.kernels.triton.tiles import size_of
from imkern.runtime.contract import (
    Branches,
    Candidate,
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
    Tunable,
)
from imkern.runtime.engine.plan import Plan


class InferenceKernels:
    """`rows` has functions like those of `TRITON_ROWS`, and `kernels` is the whole back end.

    Without `choose`, each operation takes its first candidate. With it, Triton's row kernels
    compete with any `cuda_rows`.

    Rounding to 8 bits magnifies any change in the bits before it. So `in_int8`, the size of a
    batch decides only the products' tiles, whose sums are exact.
    """

    def __init__(
        self, kernels: Kernels, rows: Any, choose: Choose | None, cuda_rows: Any, in_int8: bool
    ) -> None:
        if choose and rows is TRITON_ROWS:
            rows = ChosenRows(choose, cuda_rows, by_size=not in_int8)
        self._choose = choose
        self._rows, self.embed_norm, self.update_into = rows, embed, rows.update_into
        self.slope = partial(slope, into=rows.slope_into)
        self.product = partial(InferenceProduct, kernels=kernels, slope=self.slope, choose=choose)
        self.int8_product = partial(Int8InferenceProduct, choose=choose)
        self.attention = partial(chosen_attention, choose=None if in_int8 else choose)
        self.attention_vjp = partial(chosen_attention_vjp, choose=None if in_int8 else choose)

    def faster_plan(self, plan: Plan, run: Callable[[Plan], Any], tokens: int) -> Plan:
        """It or its rival. Quantizing costs launches, which only enough rows may pay for."""
        plans = dict[Candidate, Plan](zip(("16 bits", "8 bits"), plan.rivals, strict=True))
        in_int8 = (matrix for matrix in plans["8 bits"].products if not matrix.dtype.is_float)
        shapes = sorted({(*own.shape, own.transposed) for own in in_int8})
        name = f"later passes: {shapes}, {size_of(tokens)}"
        tunable = Tunable(name, [*plans], lambda candidate: run(plans[candidate]))
        return plans[self._choose(tunable) if self._choose else "16 bits"]

    def quantize_into(
        self, x: Tensor, origin: Tensor | None, reader: Int8InferenceProduct, quantized: Quantized
    ) -> None:
        self._rows.quantize_into(x, None, None, origin, reader.factors, None, None, None, quantized)

    def norm_quantize_into(
        self, s: Branches, norm: Norm, origin: Tensor | None, reader: Int8InferenceProduct,
        normed: Normed, total: Tensor | None, y: Tensor | None, quantized: Quantized,
    ) -> None:  # fmt: skip
        self._rows.quantize_into(*s, norm, origin, reader.factors, normed, total, y, quantized)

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
