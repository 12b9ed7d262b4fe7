"""Attention, on sequences padded again to [sequences, heads, length, width].

With s = q kᵀ / √width, p = softmax(s) and m the dropout mask, context = (m p) v.
Relative positions change the scale, and add terms to s.
"""

import torch
from torch import Tensor

from imkern.on_torch.kernels.torch.dropout import mask
from imkern.on_torch.kernels.torch.relative import PositionTerms
from imkern.runtime.contract import Attended, Heads, state_dtype


def _row_sum(x: Tensor) -> Tensor:
    return x.sum(-1, keepdim=True)


class _Padded:
    """q, k, v and p of one call, and the way between packed and padded rows."""

    def __init__(self, qkv: Tensor, heads: Heads) -> None:
        self._heads, self._operand, self._state = heads, qkv.dtype, state_dtype(qkv.dtype)
        self.q, self.k, self.v = self.pad_qkv(qkv)
        self.scale: float = heads.relative.scale if heads.relative else self.q.shape[-1] ** -0.5
        self._terms = heads.relative and PositionTerms(heads, heads.relative)
        # A finite fill keeps an empty sequence free of NaN.
        unseen = heads.sequences.padding()[:, None, None]
        if heads.window is not None:
            places = heads.sequences.pad(heads.window.places)[:, None]
            unseen = unseen | ((places[..., None] - places[:, :, None]).abs() > heads.window.radius)
        s = self._scaled(self.q @ self.k.mT, self.q, self.k)
        s = self._terms.with_bias(s) if self._terms else s
        self.s = s.masked_fill(unseen, torch.finfo(self._state).min)
        self.p = self.s.softmax(-1)
        self._mask = None
        if heads.dropout is not None:
            length = heads.sequences.max_length
            rows = heads.sequences.offsets[:-1, None] + torch.arange(length, device=qkv.device)
            head = torch.arange(heads.number, device=qkv.device)[:, None]
            self._mask = mask(heads.dropout, rows[:, None], length, self._state, head)

    def _scaled(self, s: Tensor, q: Tensor, k: Tensor) -> Tensor:
        return (self._terms.with_products(s, q, k) if self._terms else s) * self.scale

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
        return self._scaled(tq @ self.k.mT + self.q @ tk.mT, tq, tk)

    def pull_back(self, ds: Tensor, q: Tensor, k: Tensor, *, tables: bool) -> tuple[Tensor, Tensor]:
        """dq and dk. With tangents for q and k, pass `tables=False`, since those have none."""
        dq, dk = (ds * self.scale) @ k, (ds * self.scale).mT @ q
        if self._terms:
            self._terms.accumulate(ds, q, k, bias=tables)
        return self._terms.pull_back(ds, dq, dk) if self._terms and tables else (dq, dk)


def attention(qkv: Tensor, heads: Heads) -> Attended:
    a = _Padded(qkv, heads)
    return a.attended(a.drop(a.p) @ a.v, a.s.logsumexp(-1, keepdim=True))


def attention_vjp(qkv: Tensor, out: Attended, dcontext: Tensor, heads: Heads) -> Tensor:
    a = _Padded(qkv, heads)
    do = a.pad(dcontext)
    ds = a.p * a.centre(a.drop(do @ a.v.mT))
    return a.pack_qkv(*a.pull_back(ds, a.q, a.k, tables=True), a.drop(a.p).mT @ do)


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
    tdq, tdk = a.pull_back(tp * dp + a.p * tdp, a.q, a.k, tables=True)
    from_tk, from_tq = a.pull_back(a.p * dp, tq, tk, tables=False)
    return a.pack_qkv(tdq + from_tk, tdk + from_tq, a.drop(tp).mT @ do + a.drop(a.p).mT @ tdo)
