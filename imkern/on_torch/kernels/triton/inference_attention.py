"""Attention for inference: our kernel with one of its tiles, or torch's for packed texts."""

from functools import partial
from typing import Any

import torch
from torch import Tensor

from imkern.on_torch.kernels.triton.self_attention import (
    MAX_TILED_HEAD,
    Tile,
    attention,
    attention_vjp,
    head_width,
    tiles_for,
)
from imkern.on_torch.kernels.triton.tiles import size_of
from imkern.runtime.contract import Attended, Candidate, Choose, Heads, Tunable

_SHORT = 128  # tokens in a text. Longer ones are timed apart. No "whole" tile may hold fewer


def _by_torch(qkv: Tensor, heads: Heads) -> Tensor:
    from torch.nn.attention.varlen import varlen_attn  # which registers operations, slowly

    q, k, v = torch.unflatten(qkv, 1, (3, heads.number, -1)).unbind(1)
    offsets, longest = heads.sequences.offsets_in_int32, heads.sequences.max_length
    context: Any = varlen_attn(q, k, v, offsets, offsets, longest, longest)
    return torch.flatten(context, 1).contiguous()


def _tile(candidate: Candidate) -> Tile | None:
    return candidate if isinstance(candidate, tuple) else None


def _run(qkv: Tensor, heads: Heads, keep: bool, candidate: Candidate) -> tuple[Tensor, Any]:
    if candidate == "torch":
        return _by_torch(qkv, heads), None
    context, lse = attention(qkv, heads, keep, _tile(candidate))
    return context, lse if keep else None


def _tiles(form: str, qkv: Tensor, heads: Heads) -> list[Candidate]:
    return (
        [*tiles_for(form, qkv, heads)] if head_width(qkv, heads) <= MAX_TILED_HEAD else ["triton"]
    )


def _name(qkv: Tensor, heads: Heads, *form: str) -> str:
    kinds = {
        f"within {heads.window and heads.window.radius}": heads.window,
        "with a bias": heads.relative and heads.relative.bias is not None,
        "relative": heads.relative,
        "long": heads.sequences.max_length > _SHORT,
    }
    shape = f"attention of {heads.number} x {head_width(qkv, heads)}"
    return ", ".join((shape, *form, *filter(kinds.get, kinds), size_of(len(qkv))))


def chosen_attention(qkv: Tensor, heads: Heads, keep: bool, *, choose: Choose | None) -> Attended:
    run = partial(_run, qkv, heads, keep)
    if choose is None:
        return Attended(*run("triton"))
    candidates = _tiles("forward", qkv, heads)
    # torch's has no bias, its window knows nothing of holes, and it lays out `lse` otherwise.
    if not (keep or heads.window or heads.relative or head_width(qkv, heads) % 8):
        candidates.append("torch")
    return Attended(*run(choose(Tunable(_name(qkv, heads, *["kept"] * keep), candidates, run))))


def chosen_attention_vjp(
    qkv: Tensor, out: Attended, dcontext: Tensor, heads: Heads, *, choose: Choose | None
) -> Tensor:
    def run(candidate: Candidate) -> tuple[Tensor, None]:
        return attention_vjp(qkv, out, dcontext, heads, _tile(candidate)), None

    if choose is None:
        return run("triton")[0]
    return run(choose(Tunable(_name(qkv, heads, "VJP"), _tiles("vjp", qkv, heads), run)))[0]
