"""What a solver may know of a layer."""

from __future__ import annotations

from abc import ABC, abstractmethod
from collections.abc import Callable, Mapping, Sequence
from typing import TYPE_CHECKING, ClassVar, Generic, NamedTuple, TypeVar

from imkern.errors import ImkernError
from imkern.runtime.blocks.weights import Weights
from imkern.runtime.contract import (
    Constant,
    Dropout,
    DualPrecision,
    Field,
    Heads,
    Residual,
    Rotary,
    Sequences,
    Window,
)

if TYPE_CHECKING:
    from torch import Tensor

# Flat named tuples of tensors, so that an op can return them. What the forward pass leaves for the
# others, and what the VJP does. The JVP and the VJP's tangent fill them with tangents.
Values = TypeVar("Values", bound="tuple[Tensor, ...]")
Cotangents = TypeVar("Cotangents", bound="tuple[Tensor, ...]")
Rows = Callable[["Tensor"], "Tensor"]

ATTENTION_SITE, FEED_FORWARD_SITE, PROBABILITY_SITE = range(3)


def all_rows(x: Tensor) -> Tensor:
    return x


class LayerSettings(NamedTuple):
    """All of a layer that is not a weight."""

    heads: int
    eps: tuple[float, ...]  # in the order of `Block.NORMS`
    dropouts: tuple[float, ...]  # by site, and 0 where one is off
    window: int | None = None  # the radius of local attention
    rotary: str | None = None  # which of the packing's angles turn q and k
    activation: str = "gelu"  # one of the contract's `ACTIVATIONS`


class Packing(NamedTuple):
    """Where a call's packed tokens stand."""

    sequences: Sequences
    places: Tensor | None = None  # for local or relative attention: see `Window`
    rotaries: Mapping[str, Rotary] = {}


class Block(ABC, Generic[Values]):
    """A layer's weights, bound to one call's sequences and dropout masks."""

    name: ClassVar[str]
    PRODUCTS: ClassVar[Mapping[str, tuple[str, ...]]]  # each with the modules that it joins
    NORMS: ClassVar[tuple[str, ...]]
    NORM_BEFORE: ClassVar[Mapping[str, str]]  # for each product that takes one's output
    OPTIONAL: ClassVar[tuple[str, ...]] = ()  # modules that a layer may lack, as it may any bias
    GATED: ClassVar[bool] = (
        False  # whether `up` gives a gate beside each of the activation's inputs
    )
    MODULES: ClassVar[tuple[str, ...]]
    """A list of weights holds the weight and then the bias of each of these, in this order."""
    values: type[Values]

    def __init_subclass__(cls) -> None:
        super().__init_subclass__()
        if hasattr(cls, "PRODUCTS"):
            cls.MODULES = (*(name for names in cls.PRODUCTS.values() for name in names), *cls.NORMS)

    def __init__(
        self, weights: Weights, settings: LayerSettings, packing: Packing, seed: Tensor | None
    ) -> None:
        self.kernels, self.operand = weights.kernels, weights.operand
        self.input_dtype = self.operand  # in which a pass wants h, beside the state's
        self.sequences = packing.sequences
        self._dropouts = [
            Dropout(p, seed, site) if seed is not None and p > 0 else None
            for site, p in enumerate(settings.dropouts)
        ]
        window = None
        if settings.window is not None:
            assert packing.places is not None
            window = Window(settings.window, packing.places)
        relative = weights.relative and weights.relative._replace(places=packing.places)
        dropout = self._dropouts[PROBABILITY_SITE]
        self._heads = Heads(
            self.sequences, settings.heads, dropout, window, relative, weights.dtype
        )
        self._rotary = None if settings.rotary is None else packing.rotaries[settings.rotary]
        self._activation = settings.activation
        self._qkv, self._project, self._up, self._down = map(
            weights.linears.__getitem__, self.PRODUCTS
        )

    @staticmethod
    @abstractmethod
    def shapes(hidden: int, inner: int) -> Mapping[str, tuple[int, int]]:
        """The shapes of the Linears that are not square. `inner` is the width that `down` takes."""

    @classmethod
    def check(cls, hidden: int, device: object, weights: Sequence[Constant | None]) -> None:
        """Kernels trust shapes and devices, so they are checked here, once for a call."""
        if len(weights) != 2 * len(cls.MODULES):
            raise ImkernError(f"A layer has {2 * len(cls.MODULES)} tensors, not {len(weights)}.")
        down = weights[2 * cls.MODULES.index("down")]
        shapes = cls.shapes(hidden, 0 if down is None else down.shape[-1])
        for name, weight, bias in zip(cls.MODULES, weights[::2], weights[1::2], strict=True):
            if weight is None and name not in cls.OPTIONAL:
                raise ImkernError(f"{name}.weight is missing.")
            shape = (hidden,) if name in cls.NORMS else shapes.get(name, (hidden, hidden))
            for kind, tensor, needed in (("weight", weight, shape), ("bias", bias, shape[:1])):
                if tensor is not None and tensor.shape != needed:
                    raise ImkernError(
                        f"{name}.{kind} has the shape {tuple(tensor.shape)}, "
                        f"but tokens of width {hidden} need {needed}."
                    )
                if tensor is not None and tensor.device != device:
                    raise ImkernError(
                        f"{name}.{kind} is on {tensor.device}, the tokens on {device}."
                    )

    def dual(self, state: Tensor) -> DualPrecision:
        return DualPrecision(state, state.to(self.input_dtype))

    def _rotate(self, qkv: Tensor, sign: float) -> Tensor:
        return qkv if self._rotary is None else self.kernels.rotate(qkv, self._rotary, sign)

    def _activated(self, a: Tensor, keep: bool, dropout: Dropout | None) -> tuple[Tensor, Tensor]:
        """z = up(a), and its activation m. `dropout` is for a gated one."""
        if self._activation == "gelu" and not self.GATED:
            return self._up.apply_gelu(a, keep=keep)
        z = self._up.apply(a, bias=True)
        if self._activation == "gelu":
            return z, self.kernels.geglu(z, dropout)
        return z, self.kernels.activate(z, self._activation, self.GATED)

    @abstractmethod
    def forward(
        self, h: DualPrecision, *, keep: bool, rows: Rows = all_rows
    ) -> tuple[Tensor, Values]:
        """y = Layer(h). The values serve other passes only with `keep`.

        `rows` picks the tokens that go on after attention, and so those that y has.
        """


class Differentiable(Block[Values], Generic[Values, Cotangents]):
    """A block with derivatives, which training and the descent solvers need.

    They are for the exact GELU, and for attention without relative positions.
    """

    cotangents: type[Cotangents]

    @abstractmethod
    def vjp(self, at: Values, dy: Tensor) -> tuple[Tensor, Cotangents]:
        """Returns dh."""

    @abstractmethod
    def jvp(self, at: Values, th: DualPrecision) -> Tensor:
        """Returns ty."""

    @abstractmethod
    def residual_vjp(
        self, h: DualPrecision, x: Tensor, field: Field
    ) -> tuple[Residual, Tensor, Values, Cotangents]:
        """The forward pass, the turn to r = h - x - f(h), and dh, the VJP of r."""

    @abstractmethod
    def residual_vjp_tangent(
        self, at: Values, d: Cotangents, v: DualPrecision, k: Tensor | None, field: Field
    ) -> tuple[Tensor, Tensor, Values, Cotangents]:
        """The JVP of v, the turn to u = v - J v + k r, and tdh, along v for h and u for r."""

    @abstractmethod
    def accumulate(self, d: Cotangents, at: Values, scale: float, *, bias: bool) -> None:
        """Add each weight's (cotangent, input) pair to its gradient.

        A bias has the constant input 1, whose tangent is 0: pass `bias=False` with tangents.
        """
