"""The IM settings as they are kept in a model's config, and so in its config.json."""

import copy
import warnings
from typing import Any

from torch import nn
from transformers import PreTrainedConfig

from imkern.formats import check_format, restored, stored
from imkern.models.families import IM_PREFIX
from imkern.models.variants import Variant, variant_of
from imkern.solvers.config import IMConfig

KEY = "imkern"
FORMAT = 1


class IMModelConfig(Variant):
    """Its `model_type` is unknown to the Auto classes, so they refuse to load it as stock."""

    @classmethod
    def class_attributes(cls, stock: Any) -> dict[str, Any]:
        # transformers saves the class's model_type, not the instance's.
        return {"model_type": IM_PREFIX + stock.model_type}


def stock_config(config: PreTrainedConfig) -> PreTrainedConfig:
    """A copy with no trace of IM settings."""
    config = copy.deepcopy(config)
    if isinstance(config, IMModelConfig):
        config.__class__ = config.stock_class
    for name in (KEY, "model_type"):
        vars(config).pop(name, None)
    return config


def im_config(config: PreTrainedConfig, settings: IMConfig) -> PreTrainedConfig:
    """A copy that records `settings`."""
    config = stock_config(config)
    config.__class__ = variant_of(IMModelConfig, type(config))
    setattr(config, KEY, {"format": FORMAT, **stored(settings)})
    return config


def replace_config(model: nn.Module, old: PreTrainedConfig, new: PreTrainedConfig) -> None:
    """The old object is left alone: another model may have been built from it."""
    for module in model.modules():
        if vars(module).get("config") is old:
            vars(module)["config"] = new


def warn_of_ambiguity(subject: object, opened_as: str) -> None:
    warnings.warn(
        f"{subject} has an {KEY!r} entry, but a stock model_type. It was saved by a process that "
        "did not use imkern, and may have been trained without the connections. It opens "
        f"as {opened_as}. Choose with imkern.apply or imkern.remove, and save it again.",
        stacklevel=1,
    )


def read_settings(record: object) -> IMConfig:
    what = f"The config's {KEY!r} entry"
    if not isinstance(record, dict):
        raise ValueError(f"{what} is {record!r}, where an IM model has its settings.")
    fields = dict(record)
    check_format(fields.pop("format", None), FORMAT, what)
    return restored(IMConfig, fields, what)
