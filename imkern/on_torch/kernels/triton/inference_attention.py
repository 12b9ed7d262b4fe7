"""Attention for inference: our kernel with one of its tiles, or torch's for packed texts."""

from functools import partial
from typing import Any

import torch
from torch import Tensor

from imkern.on_torch.kernels.triton.launch import architecture
from imkern.on_torch.kernels.triton.self_attention import MAX_TILED_HEAD, attention, forward_form
from imkern.on_torch.kernels.triton.tiles import size_of, tiles
from imkern.runtime.contract import Attended, Candidate, Choose, Heads, Tunable

_SHORT = 128  # tokens in a text. Longer ones are timed apart


def _by_torch(qkv: Tensor, heads: Heads) -> Tensor:
    from torch.nn.attention.varlen import varlen_attn  # which registers operations, slowly

    q, k, v = torch.unflatten(qkv, 1, (3, heads.number, -1)).unbind(1)
    offsets, longest = heads.sequences.offsets_in_int32, heads.sequences.max_length
    context: Any = varlen_attn(q, k, v, offsets, offsets, longest, longest)
    return torch.flatten(context, 1).contiguous()


def _run(qkv: Tensor, heads: Heads, keep: bool, candidate: Candidate) -> tuple[Tensor, Any]:
    if candidate == "torch":
        return _by_torch(qkv, heads), None
    context, lse = attention(qkv, heads, keep, candidate if isinstance(candidate, tuple) else None)
    return context, lse if keep else None


def chosen_attention(qkv: Tensor, heads: Heads, keep: bool, *, choose: Choose | None) -> Attended:
    run, width = partial(_run, qkv, heads, keep), qkv.shape[1] // (3 * heads.number)
    if choose is None:
        return Attended(*run("triton"))
    candidates: list[Candidate] = ["triton"]
    if width <= MAX_TILED_HEAD:
        candidates = [*tiles(f"attention {forward_form(heads)}", architecture(qkv.device))]
    # torch's has no bias, its window knows nothing of holes, and it lays out `lse` otherwise.
    if not (keep or heads.window or heads.relative or width % 8):
        candidates.append("torch")
    kinds = {
        "kept": keep,
        f"within {heads.window and heads.window.radius}": heads.window,
        "with a bias": heads.relative and heads.relative.bias is not None,
        "relative": heads.relative,
        "long": heads.sequences.max_length > _SHORT,
    }
    words = f"attention of {heads.number} x {width}", *filter(kinds.get, kinds), size_of(len(qkv))
    return Attended(*run(choose(Tunable(", ".join(words), candidates, run))))
