"""What `optimize` returns: a model of the same class to every library, which calls an engine."""

import inspect
from collections.abc import Callable
from typing import Any, SupportsIndex

from torch import nn
from transformers import PreTrainedModel

from imkern.errors import ImkernError
from imkern.on_transformers.stored_layers import StoredLayers
from imkern.on_transformers.variants import Variant

_SHARED = "_modules", "_parameters", "_buffers", "_non_persistent_buffers_set"


class Optimized(Variant, nn.Module):
    """Mixed into the model's class. It has the model's modules, and falls back on its attributes.

    Its hooks and wrappers are its own, so what a `Trainer` puts on it does not reach the model.
    """

    _served: Any
    _again: Callable[[PreTrainedModel], Any]
    _layers: StoredLayers | None

    def __init__(
        self,
        served: Any,
        again: Callable[[PreTrainedModel], Any],
        layers: StoredLayers | None = None,
    ) -> None:
        """`again` makes another from a whole model. `layers` are those that a snapshot's lacks."""
        nn.Module.__init__(self)
        vars(self).update({name: vars(served.model)[name] for name in _SHARED})
        vars(self).update(training=False, _served=served, _again=again, _layers=layers)

    @classmethod
    def class_attributes(cls, stock: Any) -> dict[str, Any]:
        def forward(self: Optimized, *args: Any, **kwargs: Any) -> Any:
            return self._served.forward(*args, **kwargs)

        # A Trainer chooses a data set's columns and its labels by the signature.
        vars(forward)["__signature__"] = inspect.signature(stock.forward)
        return {"forward": forward}

    def __getattr__(self, name: str) -> Any:
        served = vars(self)["_served"]
        return getattr(served.model if hasattr(served.model, name) else served, name)

    def train(self, mode: bool = True) -> Any:
        self.training = self._served.model.train(mode).training
        return self

    def whole_model(self) -> PreTrainedModel:
        """The model that it serves. For a snapshot, that is a copy of the model as it was then."""
        model: PreTrainedModel = self._served.model
        return model if self._layers is None else self._layers.restored_in(model)

    def save_pretrained(self, *args: Any, **kwargs: Any) -> Any:
        return self.whole_model().save_pretrained(*args, **kwargs)

    def state_dict(self, *args: Any, **kwargs: Any) -> Any:
        return self.whole_model().state_dict(*args, **kwargs)

    def _load_from_state_dict(self, *args: Any, **kwargs: Any) -> None:
        if self._layers is not None:
            raise ImkernError(
                "A snapshot's weights cannot change. Load them into the model, and call optimize."
            )
        super()._load_from_state_dict(*args, **kwargs)

    def __reduce_ex__(self, protocol: SupportsIndex) -> tuple[Any, ...]:
        # Packed weights and graphs belong to one machine, so the receiver makes its own.
        return self._again, (self.whole_model(),)


def check_not_optimized(model: object) -> None:
    if isinstance(model, Optimized):
        raise ImkernError(
            f"This {type(model).__name__} comes from imkern.optimize, and is only for serving. "
            "Pass the model that optimize was given."
        )
