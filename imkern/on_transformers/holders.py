"""Finding the transformers models in what users hold: pipelines, and other libraries' modules."""

from collections.abc import Iterator
from typing import Any

from torch import nn
from transformers import PreTrainedModel

from imkern.errors import ImkernError
from imkern.on_transformers import lora
from imkern.on_transformers.copies import uncompiled
from imkern.runtime.folders.families import check_model


def _is_from(library: str, holder: object) -> bool:
    """Importing the classes to ask `isinstance` would take seconds."""
    return any(kind.__module__.startswith(f"{library}.") for kind in type(holder).__mro__)


def is_pipeline(holder: object) -> bool:
    return _is_from("transformers.pipelines", holder)


def is_sentence_transformer(holder: object) -> bool:
    """A `CrossEncoder` and a `SparseEncoder` are too."""
    return _is_from("sentence_transformers", holder)


def _outermost(module: nn.Module) -> Iterator[PreTrainedModel]:
    if isinstance(module, PreTrainedModel):
        yield module
    else:
        for child in module.children():
            yield from _outermost(child)


def models_in(holder: Any) -> list[PreTrainedModel]:
    """The model itself, or those inside it. A module of sentence-transformers may have several."""
    holder = uncompiled(holder.model if is_pipeline(holder) else holder)
    if not is_sentence_transformer(holder):
        check_model(model := lora.unwrapped(holder))
        return [model]
    for module in holder.modules():
        if (expansion := getattr(module, "query_expansion", None)) and not expansion["attend"]:
            raise ImkernError(
                f"This {type(holder).__name__} scores masked tokens, by its query_expansion, and "
                "imkern computes nothing for those. Use the model as it is."
            )
    if not (models := list(dict.fromkeys(_outermost(holder)))):
        raise ImkernError(
            f"This {type(holder).__name__} holds no transformers model, and imkern needs one. "
            "Static embeddings have no layers, and the ONNX and OpenVINO back ends run their own."
        )
    return models
