"""BERT's layer, and those that differ from it in their positions or their activation.

    a = attention_norm(h + project(attention(rotate(qkv(h)))))
    y = output_norm(a + down(activation(up(a))))

The private passes stop short of `output_norm`, or start just behind it, so that a turn there is one
kernel. `s` is the pair of terms that enters a norm.
"""

from __future__ import annotations

from collections.abc import Mapping
from typing import TYPE_CHECKING, ClassVar, NamedTuple

from imkern.runtime.blocks.block import (
    ATTENTION_SITE,
    FEED_FORWARD_SITE,
    Block,
    LayerSettings,
    Packing,
    Rows,
    all_rows,
)
from imkern.runtime.blocks.weights import Weights
from imkern.runtime.contract import Attended, Branches, DualPrecision, Field, Normed, Residual

if TYPE_CHECKING:
    from torch import Tensor


class Values(NamedTuple):
    h: Tensor
    qkv: Tensor  # rotated
    context: Tensor
    lse: Tensor
    unit: Tensor
    rstd: Tensor
    a: Tensor
    z: Tensor
    m: Tensor
    last_unit: Tensor
    last_rstd: Tensor

    @property
    def attended(self) -> Attended:
        return Attended(self.context, self.lse)

    @property
    def normed(self) -> Normed:
        return Normed(self.unit, self.rstd)

    @property
    def last(self) -> Normed:
        return Normed(self.last_unit, self.last_rstd)


class Cotangents(NamedTuple):
    y: Tensor
    down: Tensor
    m: Tensor
    z: Tensor
    a: Tensor
    projected: Tensor
    context: Tensor
    qkv: Tensor  # before the rotation


class PostNorm(Block[Values, Cotangents]):
    name, values, cotangents = "post_norm", Values, Cotangents
    PRODUCTS: ClassVar = {
        "qkv": ("query", "key", "value"),
        "project": ("project",),
        "up": ("up",),
        "down": ("down",),
    }
    NORMS = ("attention_norm", "output_norm")
    NORM_BEFORE: ClassVar = {"up": "attention_norm"}

    def __init__(
        self, weights: Weights, settings: LayerSettings, packing: Packing, seed: Tensor | None
    ) -> None:
        super().__init__(weights, settings, packing, seed)
        self._attention_norm, self._output_norm = map(weights.norms.__getitem__, self.NORMS)
        eps, dropouts = settings.eps, self._dropouts
        self._first = self._attention_norm.with_settings(eps[0], dropouts.get(ATTENTION_SITE))
        self._last = self._output_norm.with_settings(eps[1], dropouts.get(FEED_FORWARD_SITE))

    @staticmethod
    def shapes(hidden: int, inner: int) -> Mapping[str, tuple[int, int]]:
        return {"up": (inner, hidden), "down": (hidden, inner)}

    def _forward(
        self, h: DualPrecision, keep: bool, rows: Rows = all_rows
    ) -> tuple[Branches, tuple[Tensor, ...]]:
        qkv, attended = self._attention.forward(self._qkv.apply(h.operand, bias=True))
        s = Branches(rows(h.state), self._project.apply(rows(attended.context), bias=True))
        a, normed = self.kernels.add_norm(s, self._first)
        z, m = self._activation.forward(self._up, a.operand, keep)
        s = Branches(a.state, self._down.apply(m, bias=True))
        return s, (h.operand, qkv, *attended, *normed, a.operand, z, m)

    def forward(
        self, h: DualPrecision, *, keep: bool, rows: Rows = all_rows
    ) -> tuple[Tensor, Values]:
        s, values = self._forward(h, keep, rows)
        y, last = self.kernels.add_norm(s, self._last)
        return y.state, Values._make(values + last)

    def _jvp(self, at: Values, th: DualPrecision) -> tuple[Branches, tuple[Tensor, ...]]:
        tqkv = self._qkv.apply(th.operand, bias=False)
        tqkv, tattended = self._attention.jvp(at.qkv, at.attended, tqkv)
        ts = Branches(th.state, self._project.apply(tattended.context, bias=False))
        ta, tnormed = self.kernels.add_norm_jvp(at.normed, ts, self._first)
        tz = self._up.apply(ta.operand, bias=False)
        tm = self._activation.jvp(at.z, tz)
        ts = Branches(ta.state, self._down.apply(tm, bias=False))
        return ts, (th.operand, tqkv, *tattended, *tnormed, ta.operand, tz, tm)

    def _vjp(
        self, at: Values, dy: Tensor, ds: Branches, scale: float | None = None
    ) -> tuple[Tensor, Cotangents]:
        dm = self._down.transpose(ds.branch)
        dz = self._activation.vjp(at.z, dm)
        da = self._up.transpose(dz, into=ds.skip)
        dh, dprojected = self.kernels.add_norm_vjp(at.normed, da, self._first, self.operand)
        dcontext = self._project.transpose(dprojected)
        dqkv = self._attention.vjp(at.qkv, at.attended, dcontext, scale)
        dh = self._qkv.transpose(dqkv, into=dh)
        return dh, Cotangents(dy, ds.branch, dm, dz, da, dprojected, dcontext, dqkv)

    def _vjp_tangent(
        self, at: Values, d: Cotangents, t: Values, tdy: Tensor, tds: Branches, scale: float
    ) -> tuple[Tensor, Cotangents]:
        tdm = self._down.transpose(tds.branch)
        tdz = self._activation.vjp_tangent(at.z, d.m, t.z, tdm)
        tda = self._up.transpose(tdz, into=tds.skip)
        tdh, tdprojected = self.kernels.add_norm_vjp_tangent(
            at.normed, d.a, t.normed, tda, self._first, self.operand
        )
        tdcontext = self._project.transpose(tdprojected)
        tdqkv = self._attention.vjp_tangent(
            at.qkv, at.attended, d.context, t.qkv, t.attended, tdcontext, scale
        )
        tdh = self._qkv.transpose(tdqkv, into=tdh)
        return tdh, Cotangents(tdy, tds.branch, tdm, tdz, tda, tdprojected, tdcontext, tdqkv)

    def vjp(self, at: Values, dy: Tensor, scale: float | None = None) -> tuple[Tensor, Cotangents]:
        ds = self.kernels.add_norm_vjp(at.last, dy, self._last, self.operand)
        return self._vjp(at, dy, ds, scale)

    def jvp(self, at: Values, th: DualPrecision) -> Tensor:
        return self.kernels.add_norm_jvp(at.last, self._jvp(at, th)[0], self._last)[0].state

    def residual_vjp(
        self, h: DualPrecision, x: Tensor, field: Field
    ) -> tuple[Residual, Tensor, Values, Cotangents]:
        s, values = self._forward(h, keep=True)
        residual, last, ds = self.kernels.residual(s, h.state, x, self._last, field)
        dh, d = self._vjp(at := Values._make(values + last), residual.r, ds)
        return residual, dh, at, d

    def residual_vjp_tangent(
        self,
        at: Values,
        d: Cotangents,
        v: DualPrecision,
        k: Tensor | None,
        field: Field,
        scale: float,
    ) -> tuple[Tensor, Tensor, Values, Cotangents]:
        ts, tangents = self._jvp(at, v)
        u, tlast, tds = self.kernels.residual_tangent(
            at.last, d.y, ts, v.state, k, self._last, field
        )
        tdh, td = self._vjp_tangent(at, d, t := Values._make(tangents + tlast), u, tds, scale)
        return u, tdh, t, td

    def accumulate(self, d: Cotangents, at: Values, scale: float, *, bias: bool) -> None:
        self._output_norm.accumulate(d.y, at.last_unit, scale, bias=bias)
        self._down.accumulate(d.down, at.m, scale, bias=bias)
        self._up.accumulate(d.z, at.a, scale, bias=bias)
        self._attention_norm.accumulate(d.a, at.unit, scale, bias=bias)
        self._project.accumulate(d.projected, at.context, scale, bias=bias)
        self._qkv.accumulate(d.qkv, at.h, scale, bias=bias)


class GatedPostNorm(PostNorm):
    """BERT's layer with activation(gate(a)) * up(a) in the place of activation(up(a))."""

    name, GATED = "gated_post_norm", True
    PRODUCTS: ClassVar = {**PostNorm.PRODUCTS, "up": ("gate", "up")}

    @staticmethod
    def shapes(hidden: int, inner: int) -> Mapping[str, tuple[int, int]]:
        return {**PostNorm.shapes(hidden, inner), "gate": (inner, hidden)}
