"""The equation h = x + f(h) of one layer and one input."""

from __future__ import annotations

from collections.abc import Callable
from typing import TYPE_CHECKING, Any

from imkern.runtime.blocks.block import Block
from imkern.runtime.contract import DualPrecision, Field

if TYPE_CHECKING:
    from torch import Tensor

Operator = Callable[["Tensor"], "Tensor"]


class Equation:
    """J is the Jacobian of f, and `at` the block's values where J is taken."""

    def __init__(self, block: Block[Any, Any], x: Tensor, field: Field) -> None:
        self.block, self.x, self.field = block, x, field
        self.kernels, self.sequences = block.kernels, block.sequences

    def start(self, *, keep: bool) -> tuple[DualPrecision, Any]:
        """The explicit step x + f(x), and the block's values at x."""
        y, at = self.block.forward(self.block.dual(self.x), keep=keep)
        return self.explicit_step(y, self.x), at

    def explicit_step(self, y: Tensor, h: Tensor) -> DualPrecision:
        """h + f(h), given y = Layer(h). Given the layer's JVP or VJP of h, h + J h or h + Jᵀ h."""
        return self.kernels.explicit_step(y, h, self.field, self.block.input_dtype)

    def pull(self, at: Any, c: Tensor, *, accumulate: bool = False) -> Tensor:
        """The layer's VJP of c. It may add (∂f/∂θ)ᵀ c to the weights' gradients."""
        dh, d = self.block.vjp(at, c, self.field.scale if accumulate else None)
        if accumulate:
            self.block.accumulate(d, at, self.field.scale, bias=True)
        return dh

    def residual(self, h: Tensor) -> Tensor:
        y = self.block.forward(self.block.dual(h), keep=False)[0]
        return self.kernels.bare_residual(y, h, self.x, self.field, h.dtype)[0].r

    def linearise(self, h: Tensor) -> tuple[Operator, Operator]:
        """The products with J and with Jᵀ, at h."""
        block = self.block
        at = block.forward(block.dual(h), keep=True)[1]
        return (
            lambda v: self.explicit_step(block.jvp(at, block.dual(v)), v).state - v,
            lambda c: self.explicit_step(self.pull(at, c), c).state - c,
        )
