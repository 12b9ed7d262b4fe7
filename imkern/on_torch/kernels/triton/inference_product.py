"""Products for inference: each is fused with its epilogue, or is cuBLAS's and then a kernel."""

from collections.abc import Callable, Sequence
from functools import partial
from typing import Any

import torch
from torch import Tensor

from imkern.on_torch.kernels.blas import BlasProduct
from imkern.on_torch.kernels.triton.fused_product import Epilogue, Tile, multiply
from imkern.on_torch.kernels.triton.launch import architecture
from imkern.on_torch.kernels.triton.tiles import size_of, tiles
from imkern.runtime.contract import Candidate, Choose, Field, Kernels, Tunable, state_dtype

_HEAD_ROWS = 32  # up to which a product in fp32, without tensor cores, may beat cuBLAS's


class InferenceProduct:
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
        self._shape = "{} x {}".format(*self._blas.weight.shape)

    def apply(self, x: Tensor, *, bias: bool, skip: Tensor | None = None) -> Tensor:
        return self.run("apply", x, Epilogue(bias=bias, skip=skip))[0]

    def apply_gelu(self, x: Tensor, *, keep: bool) -> tuple[Tensor, Tensor]:
        name = "gelu, kept" if keep else "gelu"
        m, z = self.run(name, x, Epilogue(bias=True, activation="gelu", keep=keep))
        return z, m

    def apply_activated(self, x: Tensor, activation: str) -> Tensor:
        return self.run(activation, x, Epilogue(bias=True, activation=activation))[0]

    def transpose(self, dy: Tensor, into: Tensor | None = None) -> Tensor:
        return self.run("transpose", dy, Epilogue(True, skip=into))[0]

    def transpose_gelu_vjp(self, dy: Tensor, z: Tensor) -> Tensor:
        return self.run("gelu's VJP", dy, Epilogue(True, z=z))[0]

    def transpose_slope(
        self, dy: Tensor, into: Tensor | None, r: Tensor, field: Field
    ) -> tuple[Tensor, Tensor]:
        return self.run("slope", dy, Epilogue(True, skip=into, r=r, field=field))

    def run(self, name: str, x: Tensor, then: Epilogue) -> tuple[Tensor, Any]:
        run, head = partial(self._run, x, then), x.itemsize > 2
        if self._choose is None or (head and len(x) > _HEAD_ROWS):
            return run("cublas")
        size = "head" if head else size_of(len(x))
        listed = tiles(f"product {size}", architecture(x.device))
        fitting = (tile for tile in listed if Tile(*tile).takes(x, self._blas.weight, then.skip))
        name += "" if then.skip is None or then.skip.dtype == x.dtype else ", onto state"
        tunable = Tunable(f"{self._shape}, {name}, {size}", ["cublas", *fitting], run, then.skip)
        return run(self._choose(tunable))

    def _run(self, x: Tensor, then: Epilogue, candidate: Candidate) -> tuple[Tensor, Any]:
        blas = self._blas
        if isinstance(candidate, tuple):
            return multiply(x, blas.weight, blas.bias, then, candidate)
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


def slope(r: Tensor, dh: Tensor, field: Field, into: Callable[..., None]) -> tuple[Tensor, Tensor]:
    """g, and each row's share of ‖g‖²."""
    g, shares = torch.empty_like(r), r.new_empty(r.shape[0], 1, dtype=state_dtype(r.dtype))
    into(r, dh, field, g, shares)
    return g, shares
