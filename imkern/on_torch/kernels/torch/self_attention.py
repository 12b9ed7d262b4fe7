"""Attention, on sequences padded again to [sequences, heads, length, width].

With s = q kᵀ / √width, p = softmax(s) and m the dropout mask, context = (m p) v.
"""

import torch
from torch import Tensor

from imkern.on_torch.kernels.torch.dropout import mask
from imkern.runtime.contract import Attended, Heads, Relative, state_dtype


def _row_sum(x: Tensor) -> Tensor:
    return x.sum(-1, keepdim=True)


class _Padded:
    """q, k, v and p of one call, and the way between packed and padded rows."""

    def __init__(self, qkv: Tensor, heads: Heads) -> None:
        self._heads, self._operand, self._state = heads, qkv.dtype, state_dtype(qkv.dtype)
        self.q, self.k, self.v = self.pad_qkv(qkv)
        self.scale: float = self.q.shape[-1] ** -0.5
        # A finite fill keeps an empty sequence free of NaN.
        unseen = heads.sequences.padding()[:, None, None]
        if heads.window is not None:
            places = heads.sequences.pad(heads.window.places)[:, None]
            unseen = unseen | ((places[..., None] - places[:, :, None]).abs() > heads.window.radius)
        s = self.q @ self.k.mT
        s = s * self.scale if heads.relative is None else self._with_distances(s, heads.relative)
        self.s = s.masked_fill(unseen, torch.finfo(self._state).min)
        self.p = self.s.softmax(-1)
        self._mask = None
        if heads.dropout is not None:
            length = heads.sequences.max_length
            rows = heads.sequences.offsets[:-1, None] + torch.arange(length, device=qkv.device)
            head = torch.arange(heads.number, device=qkv.device)[:, None]
            self._mask = mask(heads.dropout, rows[:, None], length, self._state, head)

    def _with_distances(self, s: Tensor, relative: Relative) -> Tensor:
        assert relative.places is not None
        places, radius = self._heads.sequences.pad(relative.places), len(relative.buckets) // 2
        distances = (places[:, :, None] - places[:, None]).clamp(-radius, radius)
        buckets = relative.buckets[distances + radius]
        each_head, split = buckets[:, None].expand_as(s), (self._heads.number, -1)
        if relative.keys is not None:
            s = s + (self.q @ torch.unflatten(relative.keys, 0, split)).gather(3, each_head)
        if relative.queries is not None:
            s = s + (self.k @ torch.unflatten(relative.queries, 0, split)).mT.gather(2, each_head)
        s = s * relative.scale
        return s if relative.bias is None else s + relative.bias[buckets].movedim(3, 1)

    def pad(self, x: Tensor) -> Tensor:
        padded = self._heads.sequences.pad(x.to(self._state))
        return torch.unflatten(padded, 2, (self._heads.number, -1)).transpose(1, 2)

    def pad_qkv(self, qkv: Tensor) -> list[Tensor]:
        return [self.pad(part) for part in qkv.chunk(3, dim=1)]

    def _pack(self, x: Tensor) -> Tensor:
        return self._heads.sequences.pack(x.transpose(1, 2)).flatten(1).contiguous()

    def attended(self, context: Tensor, lse: Tensor) -> Attended:
        return Attended(self._pack(context).to(self._operand), self._pack(lse))

    def pack_qkv(self, *parts: Tensor) -> Tensor:
        return torch.cat([self._pack(part) for part in parts], dim=1).to(self._operand)

    def drop(self, x: Tensor) -> Tensor:
        return x if self._mask is None else x * self._mask

    def centre(self, x: Tensor) -> Tensor:
        """x minus its mean under p. Softmax's Jacobian, which is symmetric, is p times this."""
        return x - _row_sum(self.p * x)

    def score_tangent(self, tq: Tensor, tk: Tensor) -> Tensor:
        return (tq @ self.k.mT + self.q @ tk.mT) * self.scale


def attention(qkv: Tensor, heads: Heads) -> Attended:
    a = _Padded(qkv, heads)
    return a.attended(a.drop(a.p) @ a.v, a.s.logsumexp(-1, keepdim=True))


def attention_vjp(qkv: Tensor, out: Attended, dcontext: Tensor, heads: Heads) -> Tensor:
    a = _Padded(qkv, heads)
    do = a.pad(dcontext)
    ds = a.p * a.centre(a.drop(do @ a.v.mT)) * a.scale
    return a.pack_qkv(ds @ a.k, ds.mT @ a.q, a.drop(a.p).mT @ do)


def attention_jvp(qkv: Tensor, out: Attended, tqkv: Tensor, heads: Heads) -> Attended:
    a = _Padded(qkv, heads)
    tq, tk, tv = a.pad_qkv(tqkv)
    ts = a.score_tangent(tq, tk)
    return a.attended(a.drop(a.p * a.centre(ts)) @ a.v + a.drop(a.p) @ tv, _row_sum(a.p * ts))


def attention_vjp_tangent(
    qkv: Tensor,
    out: Attended,
    dcontext: Tensor,
    tqkv: Tensor,
    tout: Attended,
    tdcontext: Tensor,
    heads: Heads,
) -> Tensor:
    a = _Padded(qkv, heads)
    (tq, tk, tv), do, tdo = a.pad_qkv(tqkv), a.pad(dcontext), a.pad(tdcontext)
    tp = a.p * a.centre(a.score_tangent(tq, tk))
    dp = a.centre(a.drop(do @ a.v.mT))
    tdp = a.centre(a.drop(tdo @ a.v.mT + do @ tv.mT)) - _row_sum(tp * dp)
    ds = a.p * dp * a.scale
    tds = (tp * dp + a.p * tdp) * a.scale
    return a.pack_qkv(
        tds @ a.k + ds @ tk,
        tds.mT @ a.q + ds.mT @ tq,
        a.drop(tp).mT @ do + a.drop(a.p).mT @ tdo,
    )
