"""The `cuda` back end: the kernels of csrc/cuda. Attention and Anderson's step are Triton's."""

from functools import partial

import torch
from torch import Tensor

from imkern.on_torch.kernels.blas import BlasProduct
from imkern.on_torch.kernels.cuda.compiled import library
from imkern.on_torch.kernels.cuda.inference_rows import InferenceRows
from imkern.on_torch.kernels.rows import NativeRows
from imkern.on_torch.kernels.triton import (
    activate,
    anderson_step,
    attention,
    attention_jvp,
    attention_vjp,
    attention_vjp_tangent,
    embed,
    first_rows,
    history,
    layer_norm,
    normalize,
    operand_dtype,
    pool,
)

_BAND = 64  # rows that one block of `column_sums` adds up

_rows = NativeRows(lambda device: library(device))
gelu, gelu_vjp, gelu_vjp_tangent = _rows.gelu, _rows.gelu_vjp, _rows.gelu_vjp_tangent
add_norm, add_norm_vjp, add_norm_jvp = _rows.add_norm, _rows.add_norm_vjp, _rows.add_norm_jvp
add_norm_vjp_tangent = _rows.add_norm_vjp_tangent
geglu, geglu_vjp, geglu_jvp = _rows.geglu, _rows.geglu_vjp, _rows.geglu_jvp
geglu_vjp_tangent, rotate = _rows.geglu_vjp_tangent, _rows.rotate
pre_norm, pre_norm_vjp, pre_norm_jvp = _rows.pre_norm, _rows.pre_norm_vjp, _rows.pre_norm_jvp
pre_norm_vjp_tangent = _rows.pre_norm_vjp_tangent
bare_residual, bare_residual_tangent = _rows.bare_residual, _rows.bare_residual_tangent
explicit_step = _rows.explicit_step
residual, residual_tangent = _rows.residual, _rows.residual_tangent
fixed_step, polyak_step, polyak_step_vjp = (
    _rows.fixed_step,
    _rows.polyak_step,
    _rows.polyak_step_vjp,
)
segment_outer, segment_dots = _rows.segment_outer, _rows.segment_dots
segment_scale, segment_gram = _rows.segment_scale, _rows.segment_gram
product = partial(BlasProduct, gelu=gelu)
inference_rows = InferenceRows(lambda device: library(device))


def check(device: torch.device) -> None:
    library(device)


def column_sums(into: Tensor, dy: Tensor, x: Tensor | None, scale: float) -> None:
    bands = into.new_empty(-(-dy.shape[0] // _BAND), dy.shape[1])
    library(dy.device).column_sums(into, dy, x, scale, bands)
