"""The IM settings as they are kept in a model's config, and so in its config.json."""

import copy
from dataclasses import asdict
from typing import Any

from transformers import PreTrainedConfig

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
    setattr(config, KEY, {"format": FORMAT, **asdict(settings)})
    return config


def read_settings(record: object) -> IMConfig:
    if not isinstance(record, dict) or record.get("format") != FORMAT:
        raise ValueError(
            f"The config's {KEY!r} entry is {record!r}, and this imkern reads format {FORMAT}. "
            "If a later release saved the model, upgrade imkern."
        )
    fields = {name: value for name, value in record.items() if name != "format"}
    if odd := sorted(fields.keys() ^ asdict(IMConfig()).keys()):
        raise ValueError(f"The config's {KEY!r} entry has missing or unknown settings: {odd}.")
    return IMConfig(**fields)
