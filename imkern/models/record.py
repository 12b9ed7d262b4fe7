"""The IM settings as they are kept in a model's config, and so in its config.json."""

import copy
from typing import Any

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


def read_settings(record: object) -> IMConfig:
    what = f"The config's {KEY!r} entry"
    if not isinstance(record, dict):
        raise ValueError(f"{what} is {record!r}, where an IM model has its settings.")
    fields = dict(record)
    check_format(fields.pop("format", None), FORMAT, what)
    return restored(IMConfig, fields, what)
