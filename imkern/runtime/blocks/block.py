"""What a solver may know of a layer."""

from __future__ import annotations

from abc import ABC, abstractmethod
from collections.abc import Callable, Mapping, Sequence
from typing import TYPE_CHECKING, ClassVar, Generic, NamedTuple, TypeVar

from imkern.errors import ImkernError
from imkern.runtime.blocks.parts import Activation, Attention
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

# Where dropout acts. A site numbers a mask. Attention's probabilities take one for each head, so
# the activation's mask, which few layers have, gets the number after those.
ATTENTION_SITE, FEED_FORWARD_SITE, PROBABILITY_SITE, ACTIVATION_SITE = range(4)


def all_rows(x: Tensor) -> Tensor:
    return x


class LayerSettings(NamedTuple):
    """All of a layer that is not a weight."""

    heads: int
    eps: tuple[float, ...]  # in the order of `Block.NORMS`
    dropouts: tuple[float, ...]  # by site, and 0 where one is off. The last may be left out
    window: int | None = None  # the radius of local attention
    rotary: str | None = None  # which of the packing's angles turn q and k
    activation: str = "gelu"  # one of the contract's `ACTIVATIONS`


class Packing(NamedTuple):
    """Where a call's packed tokens stand."""

    sequences: Sequences
    places: Tensor | None = None  # for local or relative attention: see `Window`
    rotaries: Mapping[str, Rotary] = {}


class Block(ABC, Generic[Values, Cotangents]):
    """A layer's weights, bound to one call's sequences and dropout masks."""

    name: ClassVar[str]
    PRODUCTS: ClassVar[Mapping[str, tuple[str, ...]]]  # each with the modules that it joins
    NORMS: ClassVar[tuple[str, ...]]
    NORM_BEFORE: ClassVar[Mapping[str, str]]  # for each product that takes one's output
    OPTIONAL: ClassVar[tuple[str, ...]] = ()  # modules that a layer may lack, as it may any bias
    GATED: ClassVar[bool] = False  # whether `up` gives a gate beside each activation's input
    AFTER_ACTIVATION: ClassVar[int] = ACTIVATION_SITE  # the site of the dropout there
    MODULES: ClassVar[tuple[str, ...]]
    """A list of weights holds the weight and then the bias of each of these, in this order."""
    values: type[Values]
    cotangents: type[Cotangents]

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
        self._dropouts = {
            site: Dropout(p, seed, site + (settings.heads - 1) * (site == ACTIVATION_SITE))
            for site, p in enumerate(settings.dropouts)
            if seed is not None and p > 0
        }
        window = None
        if settings.window is not None:
            assert packing.places is not None
            window = Window(settings.window, packing.places)
        relative = weights.relative and weights.relative._replace(places=packing.places)
        dropout = self._dropouts.get(PROBABILITY_SITE)
        heads = Heads(self.sequences, settings.heads, dropout, window, relative, weights.dtype)
        rotary = None if settings.rotary is None else packing.rotaries[settings.rotary]
        self._attention = Attention(self.kernels, heads, rotary)
        dropout = self._dropouts.get(self.AFTER_ACTIVATION)
        self._activation = Activation(self.kernels, settings.activation, self.GATED, dropout)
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

    @abstractmethod
    def forward(
        self, h: DualPrecision, *, keep: bool, rows: Rows = all_rows
    ) -> tuple[Tensor, Values]:
        """y = Layer(h). The values serve other passes only with `keep`.

        `rows` picks the tokens that go on after attention, and so those that y has.
        """

    @abstractmethod
    def vjp(self, at: Values, dy: Tensor, scale: float | None = None) -> tuple[Tensor, Cotangents]:
        """Returns dh. With a `scale`, it accumulates the gradients of any positions' tables."""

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
        self,
        at: Values,
        d: Cotangents,
        v: DualPrecision,
        k: Tensor | None,
        field: Field,
        scale: float,
    ) -> tuple[Tensor, Tensor, Values, Cotangents]:
        """The JVP of v, the turn to u = v - J v + k r, and tdh, along v for h and u for r.

        It adds `scale` times the tangents of their cotangents to any positions' tables' gradients.
        """

    @abstractmethod
    def accumulate(self, d: Cotangents, at: Values, scale: float, *, bias: bool) -> None:
        """Add each weight's (cotangent, input) pair to its gradient.

        A bias has the constant input 1, whose tangent is 0: pass `bias=False` with tangents.
        """
