"""Importing this lets transformers' Auto classes, and tools built on them, load IM models."""

from typing import Any

import transformers
from transformers import CONFIG_MAPPING, AutoConfig, PreTrainedConfig, PreTrainedModel

from imkern.models import record
from imkern.models.families import FAMILIES, IM_PREFIX
from imkern.models.patch import apply
from imkern.models.variants import variant_of

__all__: list[str] = []

_HEADS = (
    *("", "ForPreTraining", "ForMaskedLM", "ForNextSentencePrediction", "ForTextEncoding"),
    *("ForSequenceClassification", "ForTokenClassification"),
    *("ForQuestionAnswering", "ForMultipleChoice"),
)


class _Builder:
    """Stands in for a model class: builds the stock model, then applies the recorded settings."""

    def __init__(self, stock: type[PreTrainedModel]) -> None:
        self.stock = stock
        self.__name__ = stock.__name__  # pipelines list the classes that they support

    def from_pretrained(
        self, path: str, *args: Any, config: PreTrainedConfig, **kwargs: Any
    ) -> Any:
        settings = record.read_settings(getattr(config, record.KEY, None))
        kwargs |= {"config": record.stock_config(config), "use_safetensors": True}
        loaded: Any = self.stock.from_pretrained(path, *args, **kwargs)
        apply(loaded[0] if isinstance(loaded, tuple) else loaded, settings)
        return loaded

    def _from_config(self, config: PreTrainedConfig, **kwargs: Any) -> PreTrainedModel:
        settings = record.read_settings(getattr(config, record.KEY, None))
        model: PreTrainedModel = self.stock._from_config(record.stock_config(config), **kwargs)
        return apply(model, settings)


def _register(family: str) -> None:
    stock = CONFIG_MAPPING[family]
    config = variant_of(record.IMModelConfig, stock)
    AutoConfig.register(IM_PREFIX + family, config, exist_ok=True)
    for head in _HEADS:
        auto = getattr(transformers, f"AutoModel{head}")
        if stock in auto._model_mapping:
            auto.register(config, _Builder(auto._model_mapping[stock]), exist_ok=True)


for _family in FAMILIES:
    _register(_family)
