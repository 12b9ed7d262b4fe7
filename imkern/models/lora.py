"""peft's LoRA: an adapted Linear as one weight, and the IM settings in a saved adapter."""

from typing import Any

from torch import Tensor, nn

from imkern.models.variants import Variant, variant_of

ADAPTER_KEY = "imkern_model_config"


def is_lora(module: nn.Module) -> bool:
    return (type(module).__module__, type(module).__name__) == ("peft.tuners.lora.layer", "Linear")


def _adapters(module: Any) -> list[str]:
    """Those that a call would add to the base layer's result."""
    if module.disable_adapters or module.merged:
        return []
    return [name for name in module.active_adapters if name in module.lora_A]


def obstacle(module: Any) -> str | None:
    """Why the module is not x (W + s B A)ᵀ + b, if it is not."""
    if module.disable_adapters and module.merged:
        return "is merged and disabled at once"
    for name in _adapters(module):
        dropout = module.lora_dropout[name]
        if name in module.lora_variant or module.lora_B[name].bias is not None:
            return "has a variant of LoRA, such as DoRA or a bias"
        if dropout.training and getattr(dropout, "p", 0) > 0:
            return "has lora_dropout above 0"
    return None


def adapted_weight(module: Any) -> Tensor:
    """W + s B A. Autograd takes its gradient on to A and B."""
    weight: Tensor = module.base_layer.weight
    for name in _adapters(module):
        weight = (
            weight + module.lora_B[name].weight @ module.lora_A[name].weight * module.scaling[name]
        )
    return weight


class IMAdapterConfig(Variant):
    """Writes the IM model's config into adapter_config.json. peft alone warns of that key."""

    im_model_config: dict[str, Any]

    def to_dict(self) -> dict[str, Any]:
        return {**super().to_dict(), ADAPTER_KEY: self.im_model_config}  # type: ignore[misc]


def mark_adapters(model: Any, *_: Any) -> None:
    """A state_dict hook, since peft may wrap the model after `apply` and reads that to save."""
    for config in getattr(model, "peft_config", {}).values():
        if not isinstance(config, IMAdapterConfig):
            config.__class__ = variant_of(IMAdapterConfig, type(config))
        fields = model.config.to_diff_dict()
        config.im_model_config = fields | {"architectures": [type(model).__name__]}


def unmark_adapters(model: nn.Module) -> None:
    for config in getattr(model, "peft_config", {}).values():
        if isinstance(config, IMAdapterConfig):
            del config.im_model_config
            config.__class__ = config.stock_class


def stock_adapter_config(fields: dict[str, Any]) -> Any:
    """peft's config for inference, from the fields of adapter_config.json."""
    from peft import PeftConfig

    return PeftConfig.from_peft_type(
        **{name: v for name, v in fields.items() if name != ADAPTER_KEY}
    )
