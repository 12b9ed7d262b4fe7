"""peft's LoRA: the terms of an adapted Linear, and the IM settings in a saved adapter."""

import json
from collections.abc import Iterator
from pathlib import Path
from typing import Any

from torch import Tensor, nn

from imkern.on_transformers.variants import Variant, variant_of
from imkern.runtime.folders.families import IM_PREFIX
from imkern.runtime.folders.folder import ADAPTER_CONFIG
from imkern.runtime.folders.record import ADAPTER_KEY, REFUSAL


def is_lora(module: nn.Module) -> bool:
    return (type(module).__module__, type(module).__name__) == ("peft.tuners.lora.layer", "Linear")


def active(module: Any) -> list[str]:
    """The names of the adapters that a call would add to the base layer's result."""
    if module.disable_adapters or module.merged:
        return []
    return [name for name in module.active_adapters if name in module.lora_A]


def obstacle(module: Any) -> str | None:
    """Why the module is not x Wᵀ + b + s dropout(x) Aᵀ Bᵀ, if it is not."""
    if module.disable_adapters and module.merged:
        return "is merged and disabled at once"
    for name in active(module):
        if name in module.lora_variant or module.lora_B[name].bias is not None:
            return "has a variant of LoRA, such as DoRA or a bias"
        if type(module.lora_dropout[name]) not in (nn.Dropout, nn.Identity):
            return "has a lora_dropout that is not a plain Dropout"
    return None


def is_training(module: Any) -> bool:
    """Whether it is LoRA in training, whose `terms` stay apart from its weight."""
    return is_lora(module) and any(module.lora_dropout[name].training for name in active(module))


def terms(module: Any) -> Iterator[tuple[float, Tensor, Tensor]]:
    """For each active adapter, its dropout's present rate, A, and s B."""
    for name in active(module):
        dropout, b = module.lora_dropout[name], module.lora_B[name].weight
        p = getattr(dropout, "p", 0.0) if dropout.training else 0.0
        yield float(p), module.lora_A[name].weight, b * module.scaling[name]


def adapted_weight(module: Any) -> Tensor:
    """W + s B A. Autograd takes its gradient on to A and B."""
    weight: Tensor = module.base_layer.weight
    for _, a, b in terms(module):
        weight = weight + b @ a
    return weight


def unwrapped(model: Any) -> Any:
    """The transformers model inside a PeftModel or a PeftMixedModel."""
    if type(model).__name__ == "PeftMixedModel":
        return model.base_model.model
    return model.get_base_model() if hasattr(model, "get_base_model") else model


class IMAdapterConfig(Variant):
    """Writes the IM model's config into adapter_config.json, with a type that peft alone lacks."""

    im_model_config: dict[str, Any] | None = None  # in a copy that peft made of the fields alone

    def to_dict(self) -> dict[str, Any]:
        fields: dict[str, Any] = super().to_dict()  # type: ignore[misc]
        return fields | {ADAPTER_KEY: self.im_model_config} if self.im_model_config else fields

    def save_pretrained(self, save_directory: str, **kwargs: Any) -> None:
        super().save_pretrained(save_directory, **kwargs)  # type: ignore[misc]
        if self.im_model_config and self.im_model_config["model_type"].startswith(IM_PREFIX):
            path = Path(save_directory, ADAPTER_CONFIG)
            fields = json.loads(path.read_bytes())
            fields["peft_type"] += REFUSAL
            path.write_text(json.dumps(fields, indent=2))


def with_plain_type(fields: dict[str, Any]) -> dict[str, Any]:
    """The fields of adapter_config.json, with a `peft_type` that peft knows."""
    if ADAPTER_KEY not in fields:
        return fields
    return fields | {"peft_type": fields["peft_type"].removesuffix(REFUSAL)}


def recorded(config: object) -> dict[str, Any] | None:
    """The fields of the model's config, if this peft config carries them."""
    return config.im_model_config if isinstance(config, IMAdapterConfig) else None


def record_in(config: Any, fields: dict[str, Any] | None) -> None:
    if isinstance(config, IMAdapterConfig):
        vars(config).pop("im_model_config", None)
        config.__class__ = config.stock_class
    if fields is not None:
        config.__class__ = variant_of(IMAdapterConfig, type(config))
        config.im_model_config = fields


def stock_adapter_config(fields: dict[str, Any]) -> Any:
    """peft's config from the fields of adapter_config.json."""
    from peft import PeftConfig

    return PeftConfig.from_peft_type(
        **{name: v for name, v in with_plain_type(fields).items() if name != ADAPTER_KEY}
    )
