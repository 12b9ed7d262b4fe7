"""The `torch` back end: each operation as its formula, on any device."""

import torch

from imkern.on_torch.kernels.blas import BlasProduct as product  # noqa: N813
from imkern.on_torch.kernels.outputs import history
from imkern.on_torch.kernels.torch.activation import (
    activate,
    activate_jvp,
    activate_vjp,
    activate_vjp_tangent,
    gelu,
    gelu_vjp,
    gelu_vjp_tangent,
)
from imkern.on_torch.kernels.torch.anderson import anderson_step
from imkern.on_torch.kernels.torch.embeddings import angles, embed, neighbours
from imkern.on_torch.kernels.torch.norm import (
    add_norm,
    add_norm_jvp,
    add_norm_vjp,
    add_norm_vjp_tangent,
    layer_norm,
    pre_norm,
    pre_norm_jvp,
    pre_norm_vjp,
    pre_norm_vjp_tangent,
    residual,
    residual_tangent,
)
from imkern.on_torch.kernels.torch.pooling import normalize, pool
from imkern.on_torch.kernels.torch.rotary import rotate
from imkern.on_torch.kernels.torch.segments import (
    first_rows,
    segment_dots,
    segment_gram,
    segment_outer,
    segment_scale,
)
from imkern.on_torch.kernels.torch.self_attention import (
    attention,
    attention_jvp,
    attention_vjp,
    attention_vjp_tangent,
)
from imkern.on_torch.kernels.torch.step import (
    bare_residual,
    bare_residual_tangent,
    explicit_step,
    fixed_step,
    polyak_step,
    polyak_step_vjp,
)
from imkern.on_torch.kernels.torch.sums import column_sums


def check(device: torch.device) -> None:
    """Runs wherever torch does."""


def operand_dtype(dtype: torch.dtype) -> torch.dtype:
    return dtype
