"""GELU, m = z Φ(z), where Φ is the normal distribution and φ its density."""

import torch
import triton
import triton.language as tl
from torch import Tensor

from imkern.kernels.triton.device import Pointer, load, store
from imkern.kernels.triton.launch import launch

_BLOCK = 1024


@triton.jit(do_not_specialize=["rows"])
def _gelu(
    Z: Pointer, DM: Pointer, TZ: Pointer, TDM: Pointer, Out: Pointer, rows: tl.int64,
    WIDTH: tl.constexpr, BLOCK: tl.constexpr,
) -> None:  # fmt: skip
    """z Φ; with dm, (Φ + z φ) dm; with tangents, (Φ + z φ) tdm + (2 - z²) φ tz dm.

    All are [rows, WIDTH]. The size is a product here so that loads stay wide for any `rows`.
    """
    at = tl.program_id(0).to(tl.int64) * BLOCK + tl.arange(0, BLOCK)
    inside = at < rows * WIDTH
    z = load(Z, at, inside)
    cdf = 0.5 + 0.5 * tl.erf(z * 0.7071067811865476)
    if DM is None:
        out = z * cdf
    else:
        dm, density = load(DM, at, inside), tl.exp(-0.5 * z * z) * 0.3989422804014327
        slope = cdf + z * density
        if TZ is None:
            out = slope * dm
        else:
            out = slope * load(TDM, at, inside) + (2 - z * z) * density * load(TZ, at, inside) * dm
    store(Out, at, inside, out)


def _run(z: Tensor, dm: Tensor | None, tz: Tensor | None, tdm: Tensor | None) -> Tensor:
    out, grid = torch.empty_like(z), (-(-z.numel() // _BLOCK),)
    launch(_gelu, grid, z, dm, tz, tdm, out, z.shape[0], WIDTH=z.shape[1], BLOCK=_BLOCK)
    return out


def gelu(z: Tensor) -> Tensor:
    return _run(z, None, None, None)


def gelu_vjp(z: Tensor, dm: Tensor) -> Tensor:
    return _run(z, dm, None, None)


def gelu_vjp_tangent(z: Tensor, dm: Tensor, tz: Tensor, tdm: Tensor) -> Tensor:
    return _run(z, dm, tz, tdm)
