"""ModernBERT's layer. The first of a model has no `attention_norm`.

    a = h + project(attention(rotate(qkv(attention_norm(h)))))
    y = a + down(gated_activation(up(feed_forward_norm(a))))

A norm gives the sum that entered it as `skip`, and its own output as `branch`.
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
from imkern.runtime.contract import (
    Attended,
    Branches,
    DualPrecision,
    Field,
    Normed,
    Residual,
)

if TYPE_CHECKING:
    from torch import Tensor


class Values(NamedTuple):
    first_unit: Tensor  # this and the next are empty without an `attention_norm`
    first_rstd: Tensor
    h: Tensor  # normed
    qkv: Tensor  # rotated
    context: Tensor
    lse: Tensor
    unit: Tensor
    rstd: Tensor
    a: Tensor  # normed
    z: Tensor
    m: Tensor

    @property
    def first(self) -> Normed:
        return Normed(self.first_unit, self.first_rstd)

    @property
    def attended(self) -> Attended:
        return Attended(self.context, self.lse)

    @property
    def normed(self) -> Normed:
        return Normed(self.unit, self.rstd)


class Cotangents(NamedTuple):
    y: Tensor
    down: Tensor
    m: Tensor
    z: Tensor
    a: Tensor  # of the normed a
    projected: Tensor
    context: Tensor
    qkv: Tensor  # before the rotation
    h: Tensor  # of the normed h, or empty


class PreNorm(Block[Values, Cotangents]):
    name, values, cotangents = "pre_norm", Values, Cotangents
    PRODUCTS: ClassVar = {name: (name,) for name in ("qkv", "project", "up", "down")}
    NORMS = ("attention_norm", "feed_forward_norm")
    NORM_BEFORE: ClassVar = {"qkv": "attention_norm", "up": "feed_forward_norm"}
    OPTIONAL, GATED, AFTER_ACTIVATION = ("attention_norm",), True, FEED_FORWARD_SITE

    def __init__(
        self, weights: Weights, settings: LayerSettings, packing: Packing, seed: Tensor | None
    ) -> None:
        super().__init__(weights, settings, packing, seed)
        self._attention_norm = weights.norms.get("attention_norm")
        self._feed_forward_norm = weights.norms["feed_forward_norm"]
        eps, dropouts, self._first = settings.eps, self._dropouts, None
        if self._attention_norm:
            self._first = self._attention_norm.with_settings(eps[0], None)
            self.input_dtype = weights.state  # the norm makes the operand
        self._second = self._feed_forward_norm.with_settings(eps[1], dropouts.get(ATTENTION_SITE))

    @staticmethod
    def shapes(hidden: int, inner: int) -> Mapping[str, tuple[int, int]]:
        return {"qkv": (3 * hidden, hidden), "up": (2 * inner, hidden), "down": (hidden, inner)}

    def forward(
        self, h: DualPrecision, *, keep: bool, rows: Rows = all_rows
    ) -> tuple[Tensor, Values]:
        if self._first:
            (_, n), first = self.kernels.pre_norm(h.state, None, self._first, self.operand)
        else:
            n, first = h.operand, Normed(*[h.state.new_empty(0)] * 2)
        qkv, attended = self._attention.forward(self._qkv.apply(n, bias=True))
        projected = self._project.apply(rows(attended.context), bias=True)
        a, normed = self.kernels.pre_norm(rows(h.state), projected, self._second, self.operand)
        z, m = self._activation.forward(self._up, a.branch, keep)
        y = self._down.apply(m, bias=True, skip=a.skip)
        return y, Values(*first, n, qkv, *attended, *normed, a.branch, z, m)

    def _jvp(self, at: Values, th: DualPrecision) -> tuple[Tensor, Values]:
        kernels, tn, tfirst = self.kernels, th.operand, at.first
        if self._first:
            (_, tn), tfirst = kernels.pre_norm_jvp(
                at.first, th.state, None, self._first, self.operand
            )
        tqkv, tattended = self._attention.jvp(at.qkv, at.attended, self._qkv.apply(tn, bias=False))
        tprojected = self._project.apply(tattended.context, bias=False)
        ta, tnormed = kernels.pre_norm_jvp(
            at.normed, th.state, tprojected, self._second, self.operand
        )
        tz = self._up.apply(ta.branch, bias=False)
        tm = self._activation.jvp(at.z, tz)
        ty = self._down.apply(tm, bias=False, skip=ta.skip)
        return ty, Values(*tfirst, tn, tqkv, *tattended, *tnormed, ta.branch, tz, tm)

    def _vjp(
        self, at: Values, dy: DualPrecision, scale: float | None = None
    ) -> tuple[Tensor, Cotangents]:
        kernels = self.kernels
        dm = self._down.transpose(dy.operand)
        dz = self._activation.vjp(at.z, dm)
        da = self._up.transpose(dz)
        dh, dprojected = kernels.pre_norm_vjp(at.normed, Branches(dy.state, da), self._second)
        dcontext = self._project.transpose(dprojected)
        dqkv = self._attention.vjp(at.qkv, at.attended, dcontext, scale)
        if self._first:
            dn = self._qkv.transpose(dqkv)
            dh = kernels.pre_norm_vjp(at.first, Branches(dh, dn), self._first).skip
        else:
            dn, dh = at.first_unit, self._qkv.transpose(dqkv, into=dh)
        return dh, Cotangents(*dy, dm, dz, da, dprojected, dcontext, dqkv, dn)

    def _vjp_tangent(
        self, at: Values, d: Cotangents, t: Values, tdy: DualPrecision, scale: float
    ) -> tuple[Tensor, Cotangents]:
        kernels = self.kernels
        tdm = self._down.transpose(tdy.operand)
        tdz = self._activation.vjp_tangent(at.z, d.m, t.z, tdm)
        tda = self._up.transpose(tdz)
        tdh, tdprojected = kernels.pre_norm_vjp_tangent(
            at.normed, d.a, t.normed, Branches(tdy.state, tda), self._second
        )
        tdcontext = self._project.transpose(tdprojected)
        tdqkv = self._attention.vjp_tangent(
            at.qkv, at.attended, d.context, t.qkv, t.attended, tdcontext, scale
        )
        if self._first:
            tdn = self._qkv.transpose(tdqkv)
            tdh = kernels.pre_norm_vjp_tangent(
                at.first, d.h, t.first, Branches(tdh, tdn), self._first
            ).skip
        else:
            tdn, tdh = d.h, self._qkv.transpose(tdqkv, into=tdh)
        return tdh, Cotangents(*tdy, tdm, tdz, tda, tdprojected, tdcontext, tdqkv, tdn)

    def vjp(self, at: Values, dy: Tensor, scale: float | None = None) -> tuple[Tensor, Cotangents]:
        return self._vjp(at, DualPrecision(dy, dy.to(self.operand)), scale)

    def jvp(self, at: Values, th: DualPrecision) -> Tensor:
        return self._jvp(at, th)[0]

    def residual_vjp(
        self, h: DualPrecision, x: Tensor, field: Field
    ) -> tuple[Residual, Tensor, Values, Cotangents]:
        y, at = self.forward(h, keep=True)
        residual, r = self.kernels.bare_residual(y, h.state, x, field, self.operand)
        dh, d = self._vjp(at, DualPrecision(residual.r, r))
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
        ty, t = self._jvp(at, v)
        u = self.kernels.bare_residual_tangent(ty, d.y, v.state, k, field, self.operand)
        tdh, td = self._vjp_tangent(at, d, t, u, scale)
        return u.state, tdh, t, td

    def accumulate(self, d: Cotangents, at: Values, scale: float, *, bias: bool) -> None:
        self._down.accumulate(d.down, at.m, scale, bias=bias)
        self._up.accumulate(d.z, at.a, scale, bias=bias)
        self._feed_forward_norm.accumulate(d.a, at.unit, scale, bias=bias)
        self._project.accumulate(d.projected, at.context, scale, bias=bias)
        self._qkv.accumulate(d.qkv, at.h, scale, bias=bias)
        if self._attention_norm:
            self._attention_norm.accumulate(d.h, at.first_unit, scale, bias=bias)
