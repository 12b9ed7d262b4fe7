"""The IM settings in transformers' config objects."""

import copy
from typing import Any

from torch import nn
from transformers import PreTrainedConfig

from imkern.on_transformers.variants import Variant, variant_of
from imkern.runtime.folders.families import IM_PREFIX
from imkern.runtime.folders.record import KEY, REFUSAL, activations_in, entry
from imkern.runtime.solvers.config import IMConfig


class IMModelConfig(Variant):
    """Nothing loads it as stock: the Auto classes lack its type, and others its activation."""

    @classmethod
    def class_attributes(cls, stock: Any) -> dict[str, Any]:
        # transformers saves the class's model_type, not the instance's.
        return {"model_type": IM_PREFIX + stock.model_type}

    def to_dict(self) -> dict[str, Any]:
        fields: dict[str, Any] = super().to_dict()  # type: ignore[misc]
        return fields | {key: name + REFUSAL for key, name in activations_in(fields).items()}


def stock_config(config: PreTrainedConfig) -> PreTrainedConfig:
    """A copy with no trace of IM settings."""
    config = copy.deepcopy(config)
    if isinstance(config, IMModelConfig):
        config.__class__ = config.stock_class
    for name in (KEY, "model_type"):
        vars(config).pop(name, None)
    vars(config).update(activations_in(vars(config)))
    return config


def im_config(config: PreTrainedConfig, settings: IMConfig) -> PreTrainedConfig:
    """A copy that records `settings`."""
    config = stock_config(config)
    config.__class__ = variant_of(IMModelConfig, type(config))
    setattr(config, KEY, entry(settings))
    return config


def replace_config(model: nn.Module, old: PreTrainedConfig, new: PreTrainedConfig) -> None:
    """The old object is left alone: another model may have been built from it."""
    for module in model.modules():
        if vars(module).get("config") is old:
            vars(module)["config"] = new


def install() -> None:
    from transformers.activations import ACT2FN

    plain = {name: kind for name, kind in dict.items(ACT2FN) if not name.endswith(REFUSAL)}
    ACT2FN.update({name + REFUSAL: kind for name, kind in plain.items()})
