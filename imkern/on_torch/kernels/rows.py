"""The operations of a compiled module that has the bindings of csrc/python."""

from collections.abc import Callable
from types import ModuleType

import torch
from torch import Tensor

from imkern.on_torch.kernels import outputs
from imkern.runtime.contract import (
    Branches,
    DualPrecision,
    Field,
    Norm,
    Normed,
    Polyak,
    Residual,
    Rotary,
    Sequences,
)


class NativeRows:
    def __init__(self, library: Callable[[torch.device], ModuleType]) -> None:
        self._on = library

    def gelu(self, z: Tensor) -> Tensor:
        self._on(z.device).gelu(z, m := torch.empty_like(z))
        return m

    def gelu_vjp(self, z: Tensor, dm: Tensor) -> Tensor:
        self._on(z.device).gelu_vjp(z, dm, dz := torch.empty_like(z))
        return dz

    def gelu_vjp_tangent(self, z: Tensor, dm: Tensor, tz: Tensor, tdm: Tensor) -> Tensor:
        self._on(z.device).gelu_vjp_tangent(z, dm, tz, tdm, tdz := torch.empty_like(z))
        return tdz

    def rotate(self, into: Tensor, rotary: Rotary, sign: float) -> Tensor:
        self._on(into.device).rotate(into, rotary, sign)
        return into

    def add_norm(self, s: Branches, norm: Norm) -> tuple[DualPrecision, Normed]:
        results = outputs.dual(s.skip, s.branch.dtype), outputs.normed(s.skip)
        self._on(s.skip.device).add_norm(s, norm, *results)
        return results

    def add_norm_vjp(
        self, normed: Normed, dy: Tensor, norm: Norm, operand: torch.dtype
    ) -> Branches:
        self._on(dy.device).add_norm_vjp(normed, dy, norm, ds := outputs.split(dy, operand))
        return ds

    def add_norm_jvp(
        self, normed: Normed, ts: Branches, norm: Norm
    ) -> tuple[DualPrecision, Normed]:
        results = outputs.dual(ts.skip, ts.branch.dtype), outputs.normed(ts.skip)
        self._on(ts.skip.device).add_norm_jvp(normed, ts, norm, *results)
        return results

    def add_norm_vjp_tangent(
        self,
        normed: Normed,
        dy: Tensor,
        tnormed: Normed,
        tdy: Tensor,
        norm: Norm,
        operand: torch.dtype,
    ) -> Branches:
        tds = outputs.split(dy, operand)
        self._on(dy.device).add_norm_vjp_tangent(normed, dy, tnormed, tdy, norm, tds)
        return tds

    def pre_norm(
        self, skip: Tensor, branch: Tensor | None, norm: Norm, operand: torch.dtype
    ) -> tuple[Branches, Normed]:
        results = outputs.pre_normed(skip, branch, operand)
        self._on(skip.device).pre_norm(skip, branch, norm, *results)
        return results

    def pre_norm_vjp(self, normed: Normed, dy: Branches, norm: Norm) -> Branches:
        ds = outputs.split(dy.skip, dy.branch.dtype)
        self._on(dy.skip.device).pre_norm_vjp(normed, dy, norm, ds)
        return ds

    def pre_norm_jvp(
        self,
        normed: Normed,
        tskip: Tensor,
        tbranch: Tensor | None,
        norm: Norm,
        operand: torch.dtype,
    ) -> tuple[Branches, Normed]:
        results = outputs.pre_normed(tskip, tbranch, operand)
        self._on(tskip.device).pre_norm_jvp(normed, tskip, tbranch, norm, *results)
        return results

    def pre_norm_vjp_tangent(
        self, normed: Normed, dbranch: Tensor, tnormed: Normed, tdy: Branches, norm: Norm
    ) -> Branches:
        tds = outputs.split(tdy.skip, dbranch.dtype)
        self._on(dbranch.device).pre_norm_vjp_tangent(normed, dbranch, tnormed, tdy, norm, tds)
        return tds

    def residual(
        self, s: Branches, h: Tensor, x: Tensor, norm: Norm, field: Field
    ) -> tuple[Residual, Normed, Branches]:
        results = outputs.residual(h), outputs.normed(h), outputs.split(h, s.branch.dtype)
        self._on(h.device).residual(s, h, x, norm, field, *results)
        return results

    def residual_tangent(
        self,
        normed: Normed,
        r: Tensor,
        ts: Branches,
        v: Tensor,
        k: Tensor | None,
        norm: Norm,
        field: Field,
    ) -> tuple[Tensor, Normed, Branches]:
        results = torch.empty_like(r), outputs.normed(r), outputs.split(r, ts.branch.dtype)
        self._on(r.device).residual_tangent(normed, r, ts, v, k, norm, field, *results)
        return results

    def bare_residual(
        self, y: Tensor, h: Tensor, x: Tensor, field: Field, operand: torch.dtype
    ) -> tuple[Residual, Tensor]:
        r, squares = outputs.dual(h, operand), outputs.per_row(h)
        self._on(h.device).bare_residual(y, h, x, field, r, squares)
        return Residual(r.state, squares), r.operand

    def bare_residual_tangent(
        self, ty: Tensor, r: Tensor, v: Tensor, k: Tensor | None, field: Field, operand: torch.dtype
    ) -> DualPrecision:
        self._on(v.device).bare_residual_tangent(ty, r, v, k, field, u := outputs.dual(v, operand))
        return u

    def explicit_step(
        self, y: Tensor, x: Tensor, field: Field, operand: torch.dtype
    ) -> DualPrecision:
        self._on(x.device).explicit_step(y, x, field, h := outputs.dual(x, operand))
        return h

    def fixed_step(
        self, h: DualPrecision, r: Tensor, dh: Tensor, field: Field, lr: float
    ) -> DualPrecision:
        after = outputs.dual(r, h.operand.dtype)
        self._on(r.device).fixed_step(h.state, r, dh, field, lr, after)
        return after

    def polyak_step(
        self,
        h: DualPrecision,
        residual: Residual,
        dh: Tensor,
        field: Field,
        lr: float,
        sequences: Sequences,
    ) -> tuple[DualPrecision, Polyak]:
        results = outputs.dual(dh, h.operand.dtype), outputs.polyak(dh)
        self._on(dh.device).polyak_step(h.state, residual, dh, field, lr, sequences, *results)
        return results

    def polyak_step_vjp(
        self, step: Polyak, c: DualPrecision, lr: float, sequences: Sequences
    ) -> tuple[DualPrecision, Tensor]:
        results = outputs.dual(c.state, c.operand.dtype), outputs.per_row(c.state)
        self._on(c.state.device).polyak_step_vjp(step, c.state, lr, sequences, *results)
        return results

    def segment_outer(self, e: Tensor, v: Tensor, segments: Sequences) -> Tensor:
        out = v.new_empty(segments.count, e.shape[1], v.shape[1])
        self._on(v.device).segment_outer(e, v, segments, out.flatten(0, 1))
        return out

    def segment_dots(self, a: Tensor, b: Tensor, segments: Sequences) -> Tensor:
        out = a.new_empty(segments.count, 1)
        self._on(a.device).segment_products(a, b, segments, None, out)
        return out[:, 0]

    def segment_scale(self, e: Tensor, alpha: Tensor, segments: Sequences) -> Tensor:
        self._on(e.device).segment_scale(e, alpha, segments, out := torch.empty_like(e))
        return out

    def segment_gram(self, ee: Tensor, vv: Tensor, down: Sequences, across: Sequences) -> Tensor:
        out = ee.new_empty(down.count, across.count)
        self._on(ee.device).segment_products(ee, vv, down, across, out)
        return out
