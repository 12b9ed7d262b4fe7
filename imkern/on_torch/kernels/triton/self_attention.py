"""Launching attention in its four forms."""

from typing import Any, NamedTuple

import torch
from torch import Tensor

from imkern.errors import ImkernError
from imkern.on_torch.kernels import outputs
from imkern.on_torch.kernels.triton import attention_kernels as kernels
from imkern.on_torch.kernels.triton import relative_attention
from imkern.on_torch.kernels.triton.attention_tiles import programs_for
from imkern.on_torch.kernels.triton.launch import (
    architecture,
    dropout_args,
    launch,
    next_power_of_2,
)
from imkern.on_torch.kernels.triton.tiles import tiles
from imkern.runtime.contract import Attended, Heads

MAX_HEAD, MAX_TILED_HEAD = 128, 64  # the second takes its tiles from the table
_MEANS = 32  # for each program
Tile = tuple[Any, ...]


class Tiling(NamedTuple):
    """A "whole" tile is square, and is for the VJP of sequences that fit in it."""

    columns: int
    own: int
    stream: int
    warps: int
    stages: int
    programs: int = 1
    style: str = "streamed"


def tiles_for(form: str, qkv: Tensor, heads: Heads) -> list[Tile]:
    """Those of the table that take these sequences.

    Relative positions have tiles of their own, since a pipeline slows their gathers.
    """
    if heads.relative:
        form = "relative" if form == "forward" else f"relative {form}"
    listed = tiles(f"attention {form}", architecture(qkv.device))
    longest = heads.sequences.max_length
    return [tile for tile in listed if tile[-1] != "whole" or longest <= tile[0]]


def head_width(qkv: Tensor, heads: Heads) -> int:
    return qkv.shape[1] // (3 * heads.number)


def _padded(width: int) -> int:
    return max(next_power_of_2(width), 16)  # the least that tl.dot takes


def _in_tf32(qkv: Tensor) -> bool:
    return qkv.dtype == torch.float32 and torch.backends.cuda.matmul.fp32_precision == "tf32"


def _tiling(form: str, qkv: Tensor, heads: Heads, tile: Tile | None) -> Tiling:
    """Every default fits the 64 KB of shared memory of a T4.

    They were chosen from the compiler's reports, so that heads up to 64 wide do not spill.
    """
    if (width := head_width(qkv, heads)) > MAX_HEAD:
        raise ImkernError(
            f"The 'triton' back end takes head sizes up to {MAX_HEAD}, not {width}. "
            "Use backend='torch'."
        )
    if heads.sequences.max_length * qkv.shape[1] >= 2**30:
        raise ImkernError(f"A length of {heads.sequences.max_length} is too long for 'triton'.")
    if width > MAX_TILED_HEAD or qkv.itemsize == 8:
        return Tiling(16, 16, 16, 8, 1)
    # Triton uses tensor cores from sm_80 on.
    if architecture(qkv.device) < 80 or (qkv.itemsize == 4 and not _in_tf32(qkv)):
        return Tiling(16, 16 if form == "tangent" else 32, 16, 4, 1)
    if _in_tf32(qkv):
        return Tiling(16, 64, 16, 4, 1)
    if heads.window and heads.dropout and form != "forward":  # each mask takes registers
        tile = 64, 16, 4, 1
    tiling = Tiling(_padded(width), *(tile or tiles_for(form, qkv, heads)[0]))
    return tiling._replace(programs=1) if heads.window or heads.dropout else tiling


def _launch(
    kernel: Any,
    tiling: Tiling,
    heads: Heads,
    qkv: Tensor,
    tqkv: Tensor | None,
    *tensors: Tensor | int | None,
) -> None:
    width, programs = head_width(qkv, heads), programs_for(heads.sequences, tiling.own)
    halves = 2 if kernel is kernels.vjp and tiling.style != "whole" else 1
    radius, places = heads.window or (0, None)
    launch(
        kernel,
        (programs.number, heads.number, halves),
        *(qkv, *tensors, *relative_attention.score_args(qkv, tqkv, heads), len(qkv)),
        *(programs.tiles, programs.each, places, min(radius, 2**30)),
        *dropout_args(heads.dropout),
        SHAPE=(heads.number, width, _padded(width), tiling.columns),
        SCALE=heads.relative.scale if heads.relative else width**-0.5,
        BUCKETS=relative_attention.bucket_sizes(heads.relative),
        OWN=tiling.own,
        STREAM=tiling.stream,
        PRECISION="tf32" if _in_tf32(qkv) else "ieee",
        programs=tiling.programs,
        num_warps=tiling.warps,
        num_stages=tiling.stages,
    )


def attention(qkv: Tensor, heads: Heads, keep: bool = True, tile: Tile | None = None) -> Attended:
    """Without `keep`, `lse` is left unwritten."""
    tiling, out = _tiling("forward", qkv, heads, tile), outputs.attended(qkv, heads)
    _launch(kernels.forward, tiling, heads, qkv, None, out.context, out.lse if keep else None)
    return out


def attention_jvp(qkv: Tensor, out: Attended, tqkv: Tensor, heads: Heads) -> Attended:
    tiling, tout = _tiling("jvp", qkv, heads, None), outputs.attended(qkv, heads)
    _launch(kernels.jvp, tiling, heads, qkv, tqkv, out.lse, tqkv, *tout)
    return tout


def _vjp(
    tiling: Tiling,
    heads: Heads,
    qkv: Tensor,
    out: Attended,
    dcontext: Tensor,
    tangents: tuple[Any, ...],
) -> Tensor:
    """`tangents` are those of qkv, the context, lse and dcontext, or None."""
    (tqkv, tcontext, tlse, tdcontext), width = tangents, head_width(qkv, heads)
    result, mean, tmean = torch.empty_like(qkv), None, None
    if tiling.style != "whole":
        mean, count = torch.empty_like(out.lse), out.lse.numel()
        tmean = None if tqkv is None else torch.empty_like(mean)
        given = out.context, dcontext, mean, tcontext, tdcontext, tmean, count
        shape = {"WIDTH": width, "ROWS": _MEANS, "BLOCK": next_power_of_2(width)}
        launch(kernels.vjp_means, (-(-count // _MEANS),), *given, **shape)
    kept = relative_attention.empty_cotangents(qkv, heads, 1 if tqkv is None else 2)
    tensors = out.lse, dcontext, mean, tqkv, tlse, tdcontext, tmean, result, *kept
    _launch(kernels.vjp, tiling, heads, qkv, tqkv, *tensors, relative_attention.row_pieces(heads))
    relative_attention.add_cotangents(result, kept, qkv, tqkv, heads)
    return result


def attention_vjp(
    qkv: Tensor, out: Attended, dcontext: Tensor, heads: Heads, tile: Tile | None = None
) -> Tensor:
    return _vjp(_tiling("vjp", qkv, heads, tile), heads, qkv, out, dcontext, (None,) * 4)


def attention_vjp_tangent(
    qkv: Tensor,
    out: Attended,
    dcontext: Tensor,
    tqkv: Tensor,
    tout: Attended,
    tdcontext: Tensor,
    heads: Heads,
) -> Tensor:
    tiling = _tiling("tangent", qkv, heads, None)
    return _vjp(tiling, heads, qkv, out, dcontext, (tqkv, *tout, tdcontext))
