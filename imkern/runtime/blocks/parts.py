"""The parts that all blocks have between their products, each in its four forms."""

from __future__ import annotations

from typing import TYPE_CHECKING

from imkern.runtime.blocks.weights import Linear
from imkern.runtime.contract import Attended, Dropout, Heads, Kernels, Rotary

if TYPE_CHECKING:
    from torch import Tensor


class Attention:
    """context = attention(rotate(qkv)). Its derivatives take qkv and its tangent as rotated.

    The cotangents of relative positions' tables arise within a VJP. Given a `scale`, it adds that
    multiple of them to their gradients.
    """

    def __init__(self, kernels: Kernels, heads: Heads, rotary: Rotary | None) -> None:
        self._kernels, self._rotary, self._relative = kernels, rotary, heads.relative
        self._heads = heads._replace(relative=heads.relative and heads.relative._replace(into=None))

    def _rotate(self, qkv: Tensor, sign: float) -> Tensor:
        return qkv if self._rotary is None else self._kernels.rotate(qkv, self._rotary, sign)

    def _accumulating(self, scale: float | None) -> Heads:
        if scale is None or self._relative is None or self._relative.into is None:
            return self._heads
        into = self._relative.into._replace(scale=scale)
        return self._heads._replace(relative=self._relative._replace(into=into))

    def forward(self, qkv: Tensor) -> tuple[Tensor, Attended]:
        qkv = self._rotate(qkv, 1)
        return qkv, self._kernels.attention(qkv, self._heads)

    def jvp(self, qkv: Tensor, out: Attended, tqkv: Tensor) -> tuple[Tensor, Attended]:
        tqkv = self._rotate(tqkv, 1)
        return tqkv, self._kernels.attention_jvp(qkv, out, tqkv, self._heads)

    def vjp(self, qkv: Tensor, out: Attended, dcontext: Tensor, scale: float | None) -> Tensor:
        heads = self._accumulating(scale)
        return self._rotate(self._kernels.attention_vjp(qkv, out, dcontext, heads), -1)

    def vjp_tangent(
        self,
        qkv: Tensor,
        out: Attended,
        dcontext: Tensor,
        tqkv: Tensor,
        tout: Attended,
        tdcontext: Tensor,
        scale: float,
    ) -> Tensor:
        tdqkv = self._kernels.attention_vjp_tangent(
            qkv, out, dcontext, tqkv, tout, tdcontext, self._accumulating(scale)
        )
        return self._rotate(tdqkv, -1)


class Activation:
    """m = activate(z), where z = up(a). GELU alone is an epilogue of that product."""

    def __init__(self, kernels: Kernels, name: str, gated: bool, dropout: Dropout | None) -> None:
        self._kernels, self._kind = kernels, (name, gated, dropout)
        self._is_epilogue = name == "gelu" and not gated and dropout is None

    def forward(self, up: Linear, a: Tensor, keep: bool) -> tuple[Tensor, Tensor]:
        """z and m. Without `keep`, the second may have overwritten the first."""
        if self._is_epilogue:
            return up.apply_gelu(a, keep=keep)
        z = up.apply(a, bias=True)
        return z, self._kernels.activate(z, *self._kind)

    def jvp(self, z: Tensor, tz: Tensor) -> Tensor:
        if self._is_epilogue:
            return self._kernels.gelu_vjp(z, tz)
        return self._kernels.activate_jvp(z, tz, *self._kind)

    def vjp(self, z: Tensor, dm: Tensor) -> Tensor:
        if self._is_epilogue:
            return self._kernels.gelu_vjp(z, dm)
        return self._kernels.activate_vjp(z, dm, *self._kind)

    def vjp_tangent(self, z: Tensor, dm: Tensor, tz: Tensor, tdm: Tensor) -> Tensor:
        if self._is_epilogue:
            return self._kernels.gelu_vjp_tangent(z, dm, tz, tdm)
        return self._kernels.activate_vjp_tangent(z, dm, tz, tdm, *self._kind)
