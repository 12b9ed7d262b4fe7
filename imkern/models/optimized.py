"""`optimize`, and what it returns."""

import warnings
from collections.abc import Callable
from typing import Any

import torch
from torch import Tensor, nn
from transformers import PreTrainedModel

from imkern.blocks.block import Packing
from imkern.models.families import check_model
from imkern.models.loading import max_length as position_limit
from imkern.models.packed import named_backend, read_encoder, with_encoder
from imkern.models.parts import UnfusableError
from imkern.runtime import ops
from imkern.runtime.graphs import Graphs, cuda_recorder
from imkern.runtime.int8 import Int8Encoder


def optimize(
    model: PreTrainedModel,
    *,
    max_batch: int = 32,
    max_length: int | None = None,
    int8: bool = False,
) -> nn.Module:
    """Return a module for serving, which is called as `model` is, from any number of threads.

    It reads the model's own weights, so it follows later changes to them. It takes no gradients.

    Args:
        model: In eval mode, on its final device and dtype, with IM connections or without. One
            that the kernels do not cover is served as it is, with a warning.
        max_batch: On a GPU, requests of up to this many texts replay a CUDA graph. All graphs are
            captured before this returns. A larger request runs without one.
        max_length: Likewise, in padded tokens. By default, all the model's positions.
        int8: Run the products with weights in int8, on a CPU with AVX-512 VNNI. It is faster, and
            changes a few predictions.
    """
    check_model(model)
    limit = position_limit(model)
    max_length = limit if max_length is None else max_length
    for name, value, most in (("max_batch", max_batch, 65536), ("max_length", max_length, limit)):
        if isinstance(value, bool) or not isinstance(value, int) or not 1 <= value <= most:
            raise ValueError(f"{name}={value!r} must be a whole number from 1 to {most}.")
    _check_eval(model)
    try:
        with torch.inference_mode(False), torch.no_grad():
            return Optimized(model, _LiveEncoder(model, max_batch, max_length, int8))
    except UnfusableError as error:
        if int8 or named_backend(model) != "auto":
            raise ValueError(f"optimize cannot fuse this model: {error}.") from error
        _warn(f"optimize cannot fuse this model, and calls it as it is: {error}")
        return Optimized(model, None)


def _recorder(device: torch.device) -> Callable[..., Any] | None:
    return cuda_recorder() if device.type == "cuda" else None


def _check_eval(model: nn.Module) -> None:
    if model.training:
        raise ValueError(
            "optimize is for inference, and the model is in training mode. Call eval()."
        )


class _LiveEncoder:
    """The model's layers as they are at each call."""

    def __init__(self, model: PreTrainedModel, max_batch: int, max_length: int, int8: bool) -> None:
        encoder, self._model = read_encoder(model), model
        if not encoder.reads_the_same_memory(read_encoder(model)):
            raise ValueError("This model has a LoRA adapter. Merge it first, with merge_adapter().")
        like = torch.empty(0, model.config.hidden_size, dtype=model.dtype, device=model.device)
        for layer in encoder.layers:
            layer.block.check(like, layer.tensors)
        record = _recorder(like.device)
        self._int8 = Int8Encoder(encoder, like.device) if int8 else None
        self._graphs = record and Graphs(encoder, like, max_batch, max_length, record)

    def __call__(self, x: Tensor, packing: Packing) -> Tensor:
        h = self._graphs(x, packing) if self._graphs else None
        encoder = read_encoder(self._model)  # while the device replays
        if self._graphs and not self._graphs.encoder.reads_the_same_memory(encoder):
            _warn("The model was moved, cast or changed after optimize, so its graphs are not used")
            h = None
        if int8 := self._int8:
            if not int8.stands_for(encoder):
                self._int8 = int8 = Int8Encoder(encoder, x.device)
            return int8(x, packing)
        if h is not None:
            return h
        for layer in encoder.layers:
            x = ops.run(layer, x, packing)
        return x


def _warn(problem: str) -> None:
    warnings.warn(f"{problem}. The result is right, but slower.", RuntimeWarning, stacklevel=1)


class Optimized(nn.Module):
    def __init__(self, model: PreTrainedModel, encoder: _LiveEncoder | None) -> None:
        super().__init__()
        self.model, self.training, self._encoder = model, False, encoder

    @property
    def config(self) -> Any:
        return self.model.config

    @property
    def device(self) -> torch.device:
        return self.model.device

    @torch.no_grad()
    def forward(self, *args: Any, **kwargs: Any) -> Any:
        model = self.model
        _check_eval(model)
        self._check_length(
            args[0] if args else kwargs.get("input_ids"), kwargs.get("inputs_embeds")
        )
        wanted = kwargs.get("output_hidden_states")
        wanted = model.config.output_hidden_states if wanted is None else wanted
        if self._encoder is None or wanted is not False:
            return model(*args, **kwargs)  # which unpacks after each layer
        try:
            return with_encoder(model, self._encoder)(*args, **kwargs)
        except UnfusableError as error:
            _warn(f"The model was changed after optimize: {error}")
            return model(*args, **kwargs)

    def _check_length(self, ids: Tensor | None, embeddings: Tensor | None) -> None:
        """On a GPU, a position out of range is an assertion that ends the process's context."""
        length = (
            ids.shape[-1] if ids is not None else 0 if embeddings is None else embeddings.shape[-2]
        )
        if length > (limit := position_limit(self.model)):
            raise ValueError(
                f"The input is {length} tokens long, and this model has {limit} positions. "
                f"Tokenize with truncation=True, max_length={limit}."
            )
