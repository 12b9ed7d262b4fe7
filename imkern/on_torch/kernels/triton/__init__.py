"""The `triton` back end. Products go to cuBLAS; everything between them is a Triton kernel."""

from functools import partial

import torch

from imkern.errors import UnavailableError
from imkern.on_torch.kernels.blas import BlasProduct
from imkern.on_torch.kernels.outputs import history
from imkern.on_torch.kernels.triton.activation import (
    activate,
    activate_jvp,
    activate_vjp,
    activate_vjp_tangent,
    gelu,
    gelu_vjp,
    gelu_vjp_tangent,
)
from imkern.on_torch.kernels.triton.anderson import anderson_step
from imkern.on_torch.kernels.triton.embeddings import embed
from imkern.on_torch.kernels.triton.inference import TRITON_ROWS as inference_rows  # noqa: N811
from imkern.on_torch.kernels.triton.launch import INTERPRETED
from imkern.on_torch.kernels.triton.norm import (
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
from imkern.on_torch.kernels.triton.pooling import first_rows, normalize, pool
from imkern.on_torch.kernels.triton.rotary import rotate
from imkern.on_torch.kernels.triton.segments import (
    segment_dots,
    segment_gram,
    segment_outer,
    segment_scale,
)
from imkern.on_torch.kernels.triton.self_attention import (
    attention,
    attention_jvp,
    attention_vjp,
    attention_vjp_tangent,
)
from imkern.on_torch.kernels.triton.step import (
    bare_residual,
    bare_residual_tangent,
    explicit_step,
    fixed_step,
    polyak_step,
    polyak_step_vjp,
)
from imkern.on_torch.kernels.triton.sums import column_sums

product = partial(BlasProduct, gelu=gelu)


def check(device: torch.device) -> None:
    if device.type != "cuda" and not INTERPRETED:
        raise UnavailableError(
            "it needs a model on a CUDA device, or TRITON_INTERPRET=1 set before Python starts."
        )


def operand_dtype(dtype: torch.dtype) -> torch.dtype:
    return dtype
