"""A snapshot's layers as they were before packing, kept out of memory for saving and pickling."""

import copy
import mmap
from collections.abc import Sequence
from contextlib import suppress
from tempfile import TemporaryFile
from typing import Any, NoReturn

import numpy
import torch
from numpy.typing import NDArray
from torch import Tensor, nn
from transformers import PreTrainedModel

from imkern.errors import ImkernError
from imkern.on_transformers.copies import shared_copy
from imkern.runtime.folders.families import served_family


def stack_of(model: PreTrainedModel) -> nn.Module:
    stack: nn.Module = model.base_model.get_submodule(served_family(model.config).stack)
    return stack


def _bytes(weight: Tensor) -> NDArray[numpy.uint8]:
    return weight.detach().cpu().flatten().view(torch.uint8).numpy()


def _written(weights: Sequence[Tensor]) -> mmap.mmap | bytes:
    """Their bytes in a row: in a temporary file that has no name, if one can be written."""
    with suppress(OSError), TemporaryFile() as file:
        file.writelines(_bytes(weight).data for weight in weights)
        file.flush()
        return mmap.mmap(file.fileno(), 0, access=mmap.ACCESS_READ)
    return b"".join(_bytes(weight).data for weight in weights)


class AbsentLayers(nn.Module):
    """Stands in a snapshot's stack, so that a call which goes round its engine raises."""

    def forward(self, *args: Any, **kwargs: Any) -> NoReturn:
        raise ImkernError(
            "A snapshot runs only as a whole, and a part of it was called. To serve that part, "
            "give it to imkern.optimize."
        )


class StoredLayers:
    def __init__(self, model: PreTrainedModel) -> None:
        self._hollow = stack_of(shared_copy(model))
        weights = list(self._hollow.parameters())
        self._data, self._shapes = _written(weights), [weight.shape for weight in weights]
        for weight in weights:
            weight.data = weight.new_empty(0)

    def restored_in(self, model: PreTrainedModel) -> PreTrainedModel:
        """A copy of the snapshot's model, with the layers."""
        whole, layers, start = shared_copy(model), copy.deepcopy(self._hollow), 0
        for weight, shape in zip(layers.parameters(), self._shapes, strict=True):
            size = shape.numel() * weight.itemsize
            data = torch.tensor(numpy.frombuffer(self._data, numpy.uint8, size, start))
            weight.data, start = data.view(weight.dtype).view(shape).to(weight.device), start + size
        vars(stack_of(whole))["_modules"] = layers._modules
        return whole
