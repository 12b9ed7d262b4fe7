"""The prepared encoder: the one place where blocks, solvers and weights are put together."""

from collections.abc import Callable, Sequence
from dataclasses import dataclass, replace
from functools import partial
from typing import Any, Self

import torch
from torch import Tensor

from imkern.blocks.block import Block, Packing, Settings, all_rows
from imkern.blocks.weights import Gradient, Gradients, LayerNorm, Linear, Weights
from imkern.kernels import backends
from imkern.kernels.contract import Field, Kernels, Product, state_dtype
from imkern.solvers.equation import Equation
from imkern.solvers.solver import Solver

Run = Callable[[Tensor, Packing], Tensor]
MakeProduct = Callable[[Sequence[Tensor], Sequence[Tensor] | None], Product]


@dataclass(frozen=True)
class Layer:
    """A block with its solver, on live weights or on ones that were prepared once."""

    block: type[Block[Any, Any]]
    settings: Settings
    tensors: Sequence[Tensor | None]  # in the order of `block.MODULES`; none once `prepared`
    solver: Solver
    backend: str
    dtype: torch.dtype  # of the matrix products
    weights: Weights | None = None

    def bind(
        self,
        kernels: Kernels,
        grads: Sequence[Gradient] | None = None,
        make_product: MakeProduct | None = None,
    ) -> Weights:
        """`grads` has an entry for each of `tensors`. Products are the back end's by default."""
        modules, dtype = self.block.MODULES, self.dtype
        dense = [t if t is None else t.contiguous() for t in self.tensors]
        weight, bias = (dict(zip(modules, dense[i::2], strict=True)) for i in (0, 1))
        grads = grads or [None] * len(dense)
        sums = dict(zip(modules, map(Gradients, grads[::2], grads[1::2]), strict=True))

        def linear(names: Sequence[str]) -> Linear:
            blocks: list[Any] = [weight[name] for name in names]
            biases: list[Any] | None = None
            if any(bias[name] is not None for name in names):
                pairs = zip(blocks, map(bias.get, names), strict=True)
                biases = [w.new_zeros(len(w)) if b is None else b for w, b in pairs]
            product = (
                make_product(blocks, biases)
                if make_product
                else kernels.product(blocks, biases, dtype)
            )
            return Linear(kernels, product, [sums[name] for name in names])

        norms = {
            name: LayerNorm(kernels, gain, bias[name], sums[name], dtype)
            for name in self.block.NORMS
            if (gain := weight[name]) is not None
        }
        linears = {name: linear(names) for name, names in self.block.PRODUCTS.items()}
        return Weights(kernels, kernels.operand_dtype(dtype), linears, norms)

    def prepared(self, device: torch.device, make_product: MakeProduct | None = None) -> Self:
        """With its products made now, and not in every call."""
        weights = self.bind(backends.load(self.backend, device), None, make_product)
        return replace(self, tensors=(), weights=weights)

    def equation(
        self,
        x: Tensor,
        packing: Packing,
        seed: Tensor | None = None,
        weights: Weights | None = None,
    ) -> Equation:
        """x is [tokens, hidden]. `seed` is one int64 that fixes the masks of any dropout."""
        weights = weights or self.weights or self.bind(backends.load(self.backend, x.device))
        block = self.block(weights, self.settings, packing, seed)
        return Equation(
            block, x.to(state_dtype(self.dtype)).contiguous(), Field(*self.solver.field)
        )

    def __call__(self, x: Tensor, packing: Packing, first_only: bool = False) -> Tensor:
        """Inference. h is in the state's precision, for all tokens or each sequence's first."""
        equation = self.equation(x, packing)
        first = partial(equation.kernels.first_rows, sequences=packing.sequences)
        return self.solver.infer(equation, first if first_only else all_rows)


@dataclass(frozen=True)
class Encoder:
    layers: Sequence[Layer]
    first_only: bool = False  # whether its output has only the first token of each sequence

    def prepared(self, device: torch.device, make_product: MakeProduct | None = None) -> Self:
        return replace(self, layers=[layer.prepared(device, make_product) for layer in self.layers])

    def __call__(self, x: Tensor, packing: Packing) -> Tensor:
        """Inference. Between layers, h is rounded to the precision of x."""
        with torch.autocast(x.device.type, enabled=False):
            for number, layer in enumerate(self.layers, 1):
                x = layer(x, packing, self.first_only and number == len(self.layers)).to(x.dtype)
        return x

    def reads_the_same_memory(self, other: Self) -> bool:
        """If so, a graph of one computes the other, whatever the weights hold by now."""

        def addresses(encoder: Encoder) -> list[object]:
            return [
                (
                    [t if t is None else t.data_ptr() for t in layer.tensors],
                    replace(layer, tensors=()),
                )
                for layer in encoder.layers
            ]

        return addresses(self) == addresses(other)
