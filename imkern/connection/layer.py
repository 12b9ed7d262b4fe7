"""The four passes of a post-norm transformer layer.

    a = attention_norm(h + project(attention(qkv(h))))
    y = output_norm(a + contract(gelu(expand(a))))

A pass stops short of `output_norm`, or starts just behind it: the solver turns around there,
in one kernel. `s` is the pair of terms that enters a norm.
"""

from collections.abc import Sequence
from typing import NamedTuple

from torch import Tensor

from imkern.connection.plan import Plan
from imkern.connection.weights import MODULES, LayerNorm, Linears, Parameter
from imkern.kernels.contract import (
    Attended,
    Dropout,
    DualPrecision,
    Heads,
    Kernels,
    Normed,
    Sequences,
    Split,
)

ATTENTION_SITE, OUTPUT_SITE, PROBABILITY_SITE = range(3)


class Values(NamedTuple):
    """What the forward pass leaves for the others. The JVP fills it with tangents."""

    h: Tensor
    qkv: Tensor
    attended: Attended
    normed: Normed
    a: Tensor
    z: Tensor
    m: Tensor


class Cotangents(NamedTuple):
    """What the VJP leaves for the others. Its tangent fills it with tangents."""

    contracted: Tensor
    m: Tensor
    z: Tensor
    a: Tensor
    projected: Tensor
    context: Tensor
    qkv: Tensor


class Layer:
    """One call's weights, sequences and dropout masks, bound to a back end."""

    def __init__(
        self,
        kernels: Kernels,
        parameters: Sequence[Parameter],
        sequences: Sequences,
        seed: Tensor | None,
        plan: Plan,
    ) -> None:
        modules = dict(
            zip(MODULES, zip(parameters[::2], parameters[1::2], strict=True), strict=True)
        )

        def dropout(p: float, site: int) -> Dropout | None:
            return Dropout(p, seed, site) if seed is not None and p > 0 else None

        def linears(*names: str) -> Linears:
            return Linears(kernels, [modules[name] for name in names], plan.dtype)

        def norm(name: str, eps: float, p: float, site: int) -> LayerNorm:
            return LayerNorm(kernels, modules[name], eps, dropout(p, site), plan.dtype)

        self.kernels = kernels
        self.operand = kernels.operand_dtype(plan.dtype)
        self.heads = Heads(
            sequences, plan.heads, dropout(plan.probability_dropout, PROBABILITY_SITE)
        )
        self.qkv = linears("query", "key", "value")
        self.project, self.expand, self.contract = map(linears, ("project", "expand", "contract"))
        self.attention_norm = norm(
            "attention_norm", plan.attention_eps, plan.attention_dropout, ATTENTION_SITE
        )
        self.output_norm = norm("output_norm", plan.output_eps, plan.output_dropout, OUTPUT_SITE)

    def dual(self, state: Tensor) -> DualPrecision:
        return DualPrecision(state, state.to(self.operand))

    def forward(self, h: DualPrecision) -> tuple[Split, Values]:
        qkv = self.qkv.apply(h.operand, bias=True)
        attended = self.kernels.attention(qkv, self.heads)
        s = Split(h.state, self.project.apply(attended.context, bias=True))
        a, normed = self.kernels.add_norm(s, self.attention_norm.norm)
        z = self.expand.apply(a.operand, bias=True)
        m = self.kernels.gelu(z)
        s = Split(a.state, self.contract.apply(m, bias=True))
        return s, Values(h.operand, qkv, attended, normed, a.operand, z, m)

    def jvp(self, at: Values, th: DualPrecision) -> tuple[Split, Values]:
        tqkv = self.qkv.apply(th.operand, bias=False)
        tattended = self.kernels.attention_jvp(at.qkv, at.attended, tqkv, self.heads)
        ts = Split(th.state, self.project.apply(tattended.context, bias=False))
        ta, tnormed = self.kernels.add_norm_jvp(at.normed, ts, self.attention_norm.norm)
        tz = self.expand.apply(ta.operand, bias=False)
        tm = self.kernels.gelu_vjp(at.z, tz)
        ts = Split(ta.state, self.contract.apply(tm, bias=False))
        return ts, Values(th.operand, tqkv, tattended, tnormed, ta.operand, tz, tm)

    def vjp(self, at: Values, ds: Split) -> tuple[Tensor, Cotangents]:
        """Returns dh. `ds.skip` is used up."""
        dm = self.contract.transpose(ds.branch)
        dz = self.kernels.gelu_vjp(at.z, dm)
        da = self.expand.transpose(dz, into=ds.skip)
        dh, dprojected = self.kernels.add_norm_vjp(
            at.normed, da, self.attention_norm.norm, self.operand
        )
        dcontext = self.project.transpose(dprojected)
        dqkv = self.kernels.attention_vjp(at.qkv, at.attended, dcontext, self.heads)
        dh = self.qkv.transpose(dqkv, into=dh)
        return dh, Cotangents(ds.branch, dm, dz, da, dprojected, dcontext, dqkv)

    def vjp_tangent(
        self, at: Values, d: Cotangents, t: Values, tds: Split
    ) -> tuple[Tensor, Cotangents]:
        """Returns tdh. `tds.skip` is used up."""
        tdm = self.contract.transpose(tds.branch)
        tdz = self.kernels.gelu_vjp_tangent(at.z, d.m, t.z, tdm)
        tda = self.expand.transpose(tdz, into=tds.skip)
        tdh, tdprojected = self.kernels.add_norm_vjp_tangent(
            at.normed, d.a, t.normed, tda, self.attention_norm.norm, self.operand
        )
        tdcontext = self.project.transpose(tdprojected)
        tdqkv = self.kernels.attention_vjp_tangent(
            at.qkv, at.attended, d.context, t.qkv, t.attended, tdcontext, self.heads
        )
        tdh = self.qkv.transpose(tdqkv, into=tdh)
        return tdh, Cotangents(tds.branch, tdm, tdz, tda, tdprojected, tdcontext, tdqkv)

    def accumulate(
        self, dy: Tensor, d: Cotangents, last: Normed, at: Values, scale: float, *, bias: bool
    ) -> None:
        """Add each weight's (cotangent, input) pair to its gradient.

        A bias has the constant input 1, whose tangent is 0: pass `bias=False` with tangents.
        """
        self.output_norm.accumulate(dy, last.unit, scale, bias=bias)
        self.contract.accumulate(d.contracted, at.m, scale, bias=bias)
        self.expand.accumulate(d.z, at.a, scale, bias=bias)
        self.attention_norm.accumulate(d.a, at.normed.unit, scale, bias=bias)
        self.project.accumulate(d.projected, at.attended.context, scale, bias=bias)
        self.qkv.accumulate(d.qkv, at.h, scale, bias=bias)
