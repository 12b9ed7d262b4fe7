"""A snapshot of an encoder, in the form that runs fastest on its device."""

from dataclasses import replace
from functools import partial
from typing import Any, Self

import torch
from torch import Tensor

from imkern.blocks.block import Packing
from imkern.kernels import backends
from imkern.kernels.cpu.packed import PackedProduct
from imkern.runtime import graphs
from imkern.runtime.encoder import Encoder, Layer, Run
from imkern.runtime.replay import Replays
from imkern.solvers.solver import NOTHING

DTYPES = {"fp32": torch.float32, "bf16": torch.bfloat16}


def _packed(layer: Layer, precision: str) -> Layer:
    transposed = layer.solver.passes(NOTHING)["transpose"] > 0
    product = partial(PackedProduct, precision=precision, transposed=transposed)
    tensors = [t.clone() if t is not None and t.dim() == 1 else t for t in layer.tensors]
    layer = replace(layer, tensors=tensors, dtype=torch.float32)
    return layer.prepared(torch.device("cpu"), product)


def _copied(layer: Layer, precision: str | None, device: torch.device) -> Layer:
    dtype = DTYPES[precision] if precision else layer.dtype
    tensors = [t if t is None else t.clone() for t in layer.tensors]
    return replace(layer, tensors=tensors, dtype=dtype).prepared(device)


class FrozenEncoder:
    """It shares no memory with the encoder that it was made of, and any thread may call it.

    `like` has the width, dtype and device of its inputs, and `limits` bounds the batches and the
    lengths that get CUDA graphs. A precision of None is the encoder's own.
    """

    def __init__(
        self,
        encoder: Encoder,
        like: Tensor,
        precision: str | None,
        limits: tuple[int, int] | None = None,
    ) -> None:
        device, own = like.device, encoder.layers[0].dtype
        backend = backends.resolve(encoder.layers[0].backend, device)
        self._graphs, self._dtype = None, like.dtype
        if backend == "cpu" and (precision or own != torch.float64):
            backends.load(backend, device)
            precision = precision or ("bf16" if own == torch.bfloat16 else "fp32")
            layers = [_packed(layer, precision) for layer in encoder.layers]
            encoder, self._dtype = replace(encoder, layers=layers), torch.float32
            early = any(layer.solver.stops_early for layer in layers)  # a replay cannot
            self._run: Run = encoder if early else Replays(encoder, like.shape[1])
            return
        if precision == "int8":
            raise ValueError(
                f"precision='int8' needs the 'cpu' back end, not {backend!r} on {device}."
            )
        layers = [_copied(layer, precision, device) for layer in encoder.layers]
        self._run = replace(encoder, layers=layers)
        if limits and (record := graphs.recorder(device)):
            self._graphs = graphs.Graphs(self._run, like, *limits, record)

    def __call__(self, x: Tensor, packing: Packing) -> Tensor:
        h = self._graphs(x, packing) if self._graphs else None
        return self._run(x.to(self._dtype), packing).to(x.dtype) if h is None else h

    def __deepcopy__(self, memo: Any) -> Self:
        return self  # nothing can change it
