"""Copies of a model that share its weights' memory."""

import copy
from collections.abc import Collection
from typing import TypeVar

from torch import nn

Model = TypeVar("Model", bound=nn.Module)


def shared_copy(model: Model, own: Collection[str] = ()) -> Model:
    """In eval mode and without gradients. Only the weights that `own` names are cloned."""
    frozen = {
        id(weight): nn.Parameter(weight.data.clone() if name in own else weight.data, False)
        for name, weight in model.named_parameters()
    }
    return copy.deepcopy(model, frozen).eval()
