"""Products for inference: each is fused with its epilogue, or is cuBLAS's and then a kernel."""

from abc import ABC, abstractmethod
from collections.abc import Callable, Sequence
from functools import partial
from typing import Any, Generic, TypeVar

import torch
from torch import Tensor

from imkern.on_torch.kernels.blas import BlasProduct
from imkern.on_torch.kernels.int8 import Int8Product, Quantized
from imkern.on_torch.kernels.triton.fused_product import (
    Epilogue,
    Tile,
    finish,
    multiply,
    multiply_in_int8,
)
from imkern.on_torch.kernels.triton.launch import architecture
from imkern.on_torch.kernels.triton.tiles import size_of, tiles
from imkern.runtime.contract import Candidate, Choose, Field, Kernels, Tunable, state_dtype

_HEAD_ROWS = 32  # up to which a product in fp32, without tensor cores, may beat cuBLAS's

Rows = TypeVar("Rows", Tensor, Quantized)


class _Epilogues(ABC, Generic[Rows]):
    """A plan's operations on a matrix, each as a product with an epilogue."""

    def apply(self, x: Rows, *, bias: bool, skip: Tensor | None = None) -> Tensor:
        return self.run("apply", x, Epilogue(bias=bias, skip=skip))[0]

    def apply_gelu(self, x: Rows, *, keep: bool) -> tuple[Tensor, Tensor]:
        name = "gelu, kept" if keep else "gelu"
        m, z = self.run(name, x, Epilogue(bias=True, activation="gelu", keep=keep))
        return z, m

    def apply_gelu_slope(self, x: Rows, skip: Tensor | None) -> tuple[Tensor, Tensor]:
        then = Epilogue(bias=skip is None, skip=skip, activation="gelu", keep=True, slopes=True)
        m, slopes = self.run("gelu and its slope", x, then)
        return slopes, m

    def apply_activated(self, x: Rows, activation: str) -> Tensor:
        return self.run(activation, x, Epilogue(bias=True, activation=activation))[0]

    def transpose(self, dy: Rows, into: Tensor | None = None) -> Tensor:
        return self.run("transpose", dy, Epilogue(True, skip=into))[0]

    def transpose_gelu_vjp(self, dy: Rows, z: Tensor) -> Tensor:
        return self.run("gelu's VJP", dy, Epilogue(True, z=z))[0]

    def transpose_times(self, dy: Rows, factor: Tensor) -> Tensor:
        return self.run("times a slope", dy, Epilogue(True, z=factor, slopes=True))[0]

    def transpose_slope(
        self, dy: Rows, into: Tensor | None, r: Tensor, field: Field
    ) -> tuple[Tensor, Tensor]:
        return self.run("slope", dy, Epilogue(True, skip=into, r=r, field=field))

    @abstractmethod
    def run(self, name: str, x: Rows, then: Epilogue) -> tuple[Tensor, Any]:
        """The result, and what else the epilogue gives."""


def _tunable(
    name: str, size: str, x: Tensor, weight: Tensor, then: Epilogue, run: Callable[[Candidate], Any]
) -> Tunable:
    listed = tiles(f"product {size}", architecture(x.device))
    fitting = (tile for tile in listed if Tile(*tile).takes(x, weight, then))
    onto_state = then.skip is not None and then.skip.itemsize > max(x.itemsize, 2)
    words = "{} x {}".format(*weight.shape), name, *["onto state"] * onto_state, size
    return Tunable(", ".join(words), ["cublas", *fitting], run, then.skip)


class InferenceProduct(_Epilogues[Tensor]):
    def __init__(
        self,
        weights: Sequence[Tensor],
        biases: Sequence[Tensor] | None,
        dtype: torch.dtype,
        *,
        kernels: Kernels,
        slope: Callable[[Tensor, Tensor, Field], tuple[Tensor, Tensor]],
        choose: Choose | None,
    ) -> None:
        self._blas = BlasProduct(weights, biases, dtype, kernels.gelu)
        self._kernels, self._slope, self._choose = kernels, slope, choose

    def run(self, name: str, x: Tensor, then: Epilogue) -> tuple[Tensor, Any]:
        run, head = partial(self._run, x, then), x.itemsize > 2
        if self._choose is None or (head and len(x) > _HEAD_ROWS):
            return run("cublas")
        size = "head" if head else size_of(len(x))
        return run(self._choose(_tunable(name, size, x, self._blas.weight, then, run)))

    def _run(self, x: Tensor, then: Epilogue, candidate: Candidate) -> tuple[Tensor, Any]:
        blas = self._blas
        if isinstance(candidate, tuple):
            return multiply(x, blas.weight, blas.bias, then, candidate)
        if then.slopes and then.z is not None:
            return blas.transpose(x).mul_(then.z), None
        if then.slopes:
            return finish(blas.apply(x, bias=True), x, blas.weight, then)
        if then.activation == "gelu":
            z, m = blas.apply_gelu(x, keep=then.keep)
            return m, z if then.keep else None
        if then.activation:
            return self._kernels.activate(blas.apply(x, bias=True), then.activation, False), None
        if not then.transposed:
            return blas.apply(x, bias=then.bias, skip=then.skip), None
        dx = blas.transpose(x, then.skip)
        if then.r is not None:
            return self._slope(then.r, dx, then.field)
        return (dx if then.z is None else self._kernels.gelu_vjp(then.z, dx)), None


class Int8InferenceProduct(_Epilogues[Quantized]):
    def __init__(self, plain: Int8Product, choose: Choose | None) -> None:
        self._plain, self._choose, self.factors = plain, choose, plain.factors

    def apply_change(self, x: Quantized, skip: Tensor, *, keep: bool, gelu: bool) -> Any:
        """z = skip + x Wᵀ, and with `gelu` its GELU. Without `keep`, that is all that it gives."""
        if not gelu:
            return self.apply(x, bias=False, skip=skip), None
        name = "gelu of a change, kept" if keep else "gelu of a change"
        m, z = self.run(name, x, Epilogue(skip=skip, activation="gelu", keep=keep))
        return z, m

    def run(self, name: str, x: Quantized, then: Epilogue) -> tuple[Tensor, Any]:
        plain, size = self._plain, size_of(len(x.values))

        def run(candidate: Candidate) -> tuple[Tensor, Any]:
            sizes = candidate if isinstance(candidate, tuple) else None
            return multiply_in_int8(x, plain.weight, plain.bias, then, sizes, plain.operand)

        if self._choose is None:
            return run("cublas")
        name += ", onto a skip" * (then.skip is not None)
        tunable = _tunable(f"int8 {name}", size, x.values, plain.weight.values, then, run)
        return run(self._choose(tunable))


def slope(r: Tensor, dh: Tensor, field: Field, into: Callable[..., None]) -> tuple[Tensor, Tensor]:
    """g, and each row's share of ‖g‖²."""
    g, shares = torch.empty_like(r), r.new_empty(r.shape[0], 1, dtype=state_dtype(r.dtype))
    into(r, dh, field, g, shares)
    return g, shares
