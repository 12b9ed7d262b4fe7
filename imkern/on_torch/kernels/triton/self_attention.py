"""Launching attention in its four forms."""

from typing import Any, NamedTuple

import torch
from torch import Tensor

from imkern.errors import ImkernError
from imkern.on_torch.kernels import outputs
from imkern.on_torch.kernels.triton import attention_kernels as kernels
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
    own: int
    stream: int
    columns: int
    warps: int
    stages: int
    programs: int = 1


def _tiling(
    form: str, qkv: Tensor, padded_width: int, tf32: bool, heads: Heads, tile: Tile | None
) -> Tiling:
    """Every default fits the 64 KB of shared memory of a T4.

    They were chosen from the compiler's reports, so that heads up to 64 wide do not spill.
    """
    if padded_width > MAX_TILED_HEAD or qkv.itemsize == 8:
        return Tiling(16, 16, 16, 8, 1)
    target = architecture(qkv.device)  # Triton uses tensor cores from sm_80 on
    if target < 80 or (qkv.itemsize == 4 and not tf32):
        return Tiling(16 if form == "tangent" else 32, 16, 16, 4, 1)
    if tf32:
        return Tiling(64, 16, 16, 4, 1)
    if heads.window and heads.dropout and form != "forward":  # each mask takes registers
        tile = 64, 16, 4, 1
    own, stream, *rest = tile or tiles(f"attention {form}", target)[0]
    tiling = Tiling(own, stream, padded_width, *rest)
    return tiling._replace(programs=1) if heads.window or heads.dropout else tiling


def _launch(
    kernel: Any,
    form: str,
    heads: Heads,
    qkv: Tensor,
    *tensors: Tensor | int | None,
    tile: Tile | None = None,
    **constants: int,
) -> None:
    width = qkv.shape[1] // (3 * heads.number)
    if width > MAX_HEAD:
        raise ImkernError(
            f"The 'triton' back end takes head sizes up to {MAX_HEAD}, not {width}. "
            "Use backend='torch'."
        )
    if heads.sequences.max_length * qkv.shape[1] >= 2**30:
        raise ImkernError(f"A length of {heads.sequences.max_length} is too long for 'triton'.")
    padded = max(next_power_of_2(width), 16)  # the least that tl.dot takes
    tf32 = qkv.dtype == torch.float32 and torch.backends.cuda.matmul.fp32_precision == "tf32"
    tiling = _tiling(form, qkv, padded, tf32, heads, tile)
    each = -(-heads.sequences.max_length // tiling.own)
    radius, places = heads.window or (0, None)
    launch(
        kernel,
        (heads.sequences.count * each, heads.number, 2 if kernel is kernels.vjp else 1),
        *(qkv, *tensors, heads.sequences.offsets, each, places, min(radius, 2**30)),
        *dropout_args(heads.dropout),
        SHAPE=(heads.number, width, padded, tiling.columns),
        SCALE=heads.relative.scale if heads.relative else width**-0.5,
        OWN=tiling.own,
        STREAM=tiling.stream,
        PRECISION="tf32" if tf32 else "ieee",
        programs=tiling.programs,
        num_warps=tiling.warps,
        num_stages=tiling.stages,
        **constants,
    )


def _with_buckets(part: Tensor, table: Tensor | None, heads: Heads) -> Tensor | None:
    """[heads, tokens, buckets]: each head's q or k times the table's vector for every bucket."""
    if table is None:
        return None
    split = heads.number, -1
    vectors, columns = torch.unflatten(part, 1, split), torch.unflatten(table, 0, split)
    return torch.bmm(vectors.transpose(0, 1), columns.to(part.dtype))


def forward_form(heads: Heads) -> str:
    """Relative positions have tiles of their own, since a pipeline slows their gathers."""
    return "relative" if heads.relative else "forward"


def attention(qkv: Tensor, heads: Heads, keep: bool = True, tile: Tile | None = None) -> Attended:
    """Without `keep`, `lse` is left unwritten."""
    out, tables, radius, count = outputs.attended(qkv, heads), [None] * 5, 0, 0
    if relative := heads.relative:
        q, k, _ = qkv.chunk(3, dim=1)
        terms = _with_buckets(q, relative.keys, heads), _with_buckets(k, relative.queries, heads)
        tables = [relative.buckets, relative.places, relative.bias, *terms]  # type: ignore[list-item]
        radius = len(relative.buckets) // 2
        count = max(0 if term is None else term.shape[2] for term in terms)
    tensors = out.context, out.lse if keep else None, *tables, len(qkv)
    _launch(
        kernels.forward,
        forward_form(heads),
        heads,
        qkv,
        *tensors,
        tile=tile,
        RADIUS=radius,
        COUNT=count,
    )
    return out


def attention_jvp(qkv: Tensor, out: Attended, tqkv: Tensor, heads: Heads) -> Attended:
    _launch(kernels.jvp, "jvp", heads, qkv, out.lse, tqkv, *(tout := outputs.attended(qkv, heads)))
    return tout


def _vjp(
    form: str, heads: Heads, qkv: Tensor, out: Attended, dcontext: Tensor, tangents: tuple[Any, ...]
) -> Tensor:
    """`tangents` are those of qkv, the context, lse and dcontext, or None."""
    (tqkv, tcontext, tlse, tdcontext), width = tangents, dcontext.shape[1] // heads.number
    result, mean = torch.empty_like(qkv), torch.empty_like(out.lse)
    tmean, count = None if tqkv is None else torch.empty_like(mean), mean.numel()
    given = out.context, dcontext, mean, tcontext, tdcontext, tmean, count
    shape = {"WIDTH": width, "ROWS": _MEANS, "BLOCK": next_power_of_2(width)}
    launch(kernels.vjp_means, (-(-count // _MEANS),), *given, **shape)
    tensors = out.lse, dcontext, mean, tqkv, tlse, tdcontext, tmean, result
    _launch(kernels.vjp, form, heads, qkv, *tensors)
    return result


def attention_vjp(qkv: Tensor, out: Attended, dcontext: Tensor, heads: Heads) -> Tensor:
    return _vjp("vjp", heads, qkv, out, dcontext, (None,) * 4)


def attention_vjp_tangent(
    qkv: Tensor,
    out: Attended,
    dcontext: Tensor,
    tqkv: Tensor,
    tout: Attended,
    tdcontext: Tensor,
    heads: Heads,
) -> Tensor:
    return _vjp("tangent", heads, qkv, out, dcontext, (tqkv, *tout, tdcontext))
