"""Where each supported family of encoders keeps the parts of a layer."""

from collections.abc import Mapping, Sequence
from dataclasses import dataclass
from typing import cast

from torch import nn
from transformers import PreTrainedModel


@dataclass(frozen=True)
class Paths:
    """Dotted, from a layer."""

    modules: Mapping[str, str]  # keyed by `connection.weights.MODULES`
    activation: str
    # On attention's probabilities, on its output and on the feed-forward output.
    dropouts: tuple[str, str | None, str]


@dataclass(frozen=True)
class Family:
    layer_class: str
    paths: Paths | None  # None if the kernels do not cover its layers
    stack: str = "encoder.layer"  # from the base model

    def has_class_of(self, layer: nn.Module) -> bool:
        """False for a subclass too, which may compute something else."""
        kind = getattr(layer, "stock_class", type(layer))
        return kind.__name__ == self.layer_class and kind.__module__.startswith("transformers.")


_BERT = Paths(
    modules={
        "query": "attention.self.query",
        "key": "attention.self.key",
        "value": "attention.self.value",
        "project": "attention.output.dense",
        "expand": "intermediate.dense",
        "contract": "output.dense",
        "attention_norm": "attention.output.LayerNorm",
        "output_norm": "output.LayerNorm",
    },
    activation="intermediate.intermediate_act_fn",
    dropouts=("attention.self.dropout", "attention.output.dropout", "output.dropout"),
)
_DISTILBERT = Paths(
    modules={
        "query": "attention.q_lin",
        "key": "attention.k_lin",
        "value": "attention.v_lin",
        "project": "attention.out_lin",
        "expand": "ffn.lin1",
        "contract": "ffn.lin2",
        "attention_norm": "sa_layer_norm",
        "output_norm": "output_layer_norm",
    },
    activation="ffn.activation",
    dropouts=("attention.dropout", None, "ffn.dropout"),
)

FAMILIES = {
    "bert": Family("BertLayer", _BERT),
    "roberta": Family("RobertaLayer", _BERT),
    "xlm-roberta": Family("XLMRobertaLayer", _BERT),
    "camembert": Family("CamembertLayer", _BERT),
    "electra": Family("ElectraLayer", _BERT),
    "distilbert": Family("TransformerBlock", _DISTILBERT, stack="transformer.layer"),
    "mpnet": Family("MPNetLayer", None),
    "deberta": Family("DebertaLayer", None),
    "deberta-v2": Family("DebertaV2Layer", None),
}

IM_PREFIX = "im-"
"""An IM model's `model_type` is its family's with this in front."""


def supported_family(model_type: str, subject: str) -> str:
    name = model_type.removeprefix(IM_PREFIX)
    if name not in FAMILIES:
        raise ValueError(
            f"{subject} has the model type {name!r}, which imkern does not support. "
            f"It supports these encoders: {', '.join(FAMILIES)}."
        )
    return name


def family_name(model: PreTrainedModel) -> str:
    if not isinstance(model, PreTrainedModel):
        raise TypeError(
            f"imkern needs a transformers model, such as BertModel, not a {type(model).__name__}. "
            "If yours wraps one, pass the model inside."
        )
    return supported_family(model.config.model_type, type(model).__name__)


def encoder_layers(model: PreTrainedModel) -> Sequence[nn.Module]:
    stack = model.base_model.get_submodule(FAMILIES[family_name(model)].stack)
    return cast(Sequence[nn.Module], stack)
