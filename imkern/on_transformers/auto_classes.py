"""Teaching transformers' Auto classes the `model_type` of a family's IM models."""

import copy
import functools
from typing import Any

import transformers
from transformers import CONFIG_MAPPING, AutoConfig, PreTrainedConfig, PreTrainedModel

from imkern.on_transformers import hooks, record, sync
from imkern.on_transformers.variants import variant_of
from imkern.runtime.folders.families import IM_PREFIX

_HEADS = (
    *("", "ForPreTraining", "ForMaskedLM", "ForNextSentencePrediction", "ForTextEncoding"),
    *("ForSequenceClassification", "ForTokenClassification"),
    *("ForQuestionAnswering", "ForMultipleChoice"),
)


class _Builder:
    """Stands in for a model class, which connects itself when it is given an IM config."""

    def __init__(self, stock: type[PreTrainedModel]) -> None:
        self.stock = stock
        self.config_class = stock.config_class  # the Auto classes of transformers 5.3 read it
        self.__name__ = stock.__name__  # pipelines list the classes that they support

    def from_pretrained(self, *args: Any, **kwargs: Any) -> Any:
        kwargs["use_safetensors"] = True
        loaded: Any = self.stock.from_pretrained(*args, **kwargs)
        for layer in sync.connections(loaded[0] if isinstance(loaded, tuple) else loaded):
            hooks.check_not_dispatched(layer)
        return loaded

    def _from_config(self, config: PreTrainedConfig, **kwargs: Any) -> PreTrainedModel:
        model: PreTrainedModel = self.stock._from_config(copy.deepcopy(config), **kwargs)
        return model


@functools.cache
def register(family: str) -> None:
    stock = CONFIG_MAPPING[family]
    config = variant_of(record.IMModelConfig, stock)
    AutoConfig.register(IM_PREFIX + family, config, exist_ok=True)
    for head in _HEADS:
        auto = getattr(transformers, f"AutoModel{head}")
        if stock in auto._model_mapping:
            auto.register(config, _Builder(auto._model_mapping[stock]), exist_ok=True)
