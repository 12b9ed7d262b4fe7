"""An encoder on live weights, whose products run in int8. Everything else stays in fp32."""

from collections.abc import Sequence
from typing import NoReturn

import torch
from torch import Tensor

from imkern.blocks.block import Packing
from imkern.kernels.contract import UnavailableError
from imkern.runtime.encoder import Encoder


def quantized(x: Tensor) -> tuple[Tensor, Tensor]:
    """Symmetric, with a scale for each row, so that no token depends on another."""
    scale = x.abs().amax(1, keepdim=True).clamp_min_(1e-30).div_(127)
    return (x / scale).round_().to(torch.int8), scale


class Int8Product:
    def __init__(self, weights: Sequence[Tensor], biases: Sequence[Tensor] | None) -> None:
        self._weight, scale = quantized(torch.cat(list(weights)))
        self._scale, self._bias = scale.T, torch.cat(list(biases)) if biases else 0

    def apply(self, x: Tensor, *, bias: bool, skip: Tensor | None = None) -> Tensor:
        x, scale = quantized(x)
        y = (torch._int_mm(x, self._weight.T) * scale).mul_(self._scale)
        y = y.add_(self._bias) if bias else y
        return y if skip is None else y.add_(skip)

    def apply_gelu(self, x: Tensor, *, keep: bool) -> tuple[Tensor, Tensor]:
        z = self.apply(x, bias=True)
        return z, torch.nn.functional.gelu(z)

    def transpose(self, dy: Tensor, into: Tensor | None = None) -> Tensor:
        dy, scale = quantized(dy * self._scale)
        dx = torch._int_mm(dy, self._weight)
        return dx * scale if into is None else into.addcmul_(dx, scale)

    def accumulate(self, into: Tensor, dy: Tensor, x: Tensor, scale: float) -> NoReturn:
        raise RuntimeError("int8 products are for inference.")


def _check(encoder: Encoder, device: torch.device) -> None:
    if device.type != "cpu" or any(layer.dtype != torch.float32 for layer in encoder.layers):
        raise ValueError("int8=True needs a float32 model on the CPU, and no autocast.")
    # torch._int_mm reaches oneDNN only then. Its other path is many times slower than fp32.
    if not torch.cpu.get_capabilities().get("avx512_vnni"):
        raise UnavailableError("int8=True needs a processor with AVX-512 VNNI. Leave it out here.")


def _versions(encoder: Encoder) -> list[int]:
    tensors = [t for layer in encoder.layers for t in layer.tensors if t is not None]
    return [0 if tensor.is_inference() else tensor._version for tensor in tensors]


class Int8Encoder:
    def __init__(self, encoder: Encoder, device: torch.device) -> None:
        _check(encoder, device)
        self._source, self._versions = encoder, _versions(encoder)
        self._quantized = encoder.prepared(device, Int8Product)

    def stands_for(self, encoder: Encoder) -> bool:
        return self._source.reads_the_same_memory(encoder) and self._versions == _versions(encoder)

    def __call__(self, x: Tensor, packing: Packing) -> Tensor:
        return self._quantized(x, packing)
