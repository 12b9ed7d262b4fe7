"""What is saved is what runs: each save takes the IM settings from the layers that are there."""

from collections.abc import Iterator
from contextlib import contextmanager
from dataclasses import dataclass, replace
from typing import Any, TypeGuard

from torch import nn
from transformers import PreTrainedConfig, PreTrainedModel

from imkern.errors import ImkernError
from imkern.on_transformers import hooks, lora, record
from imkern.on_transformers.layer import solver_of
from imkern.runtime.folders.families import FAMILIES, IM_PREFIX, encoder_layers, family_of
from imkern.runtime.folders.record import KEY
from imkern.runtime.solvers.config import IMConfig


def family_in(config: PreTrainedConfig) -> str:
    return config.model_type.removeprefix(IM_PREFIX)


def has_layers(model: nn.Module) -> TypeGuard[PreTrainedModel]:
    """Whether it is of a supported family, with its layers where that family keeps them."""
    if not isinstance(model, PreTrainedModel) or family_in(model.config) not in FAMILIES:
        return False
    try:
        encoder_layers(model)
    except AttributeError:
        return False
    return True


def encoders(model: PreTrainedModel) -> list[PreTrainedModel]:
    """The base models of its own family that it holds. A head of one's own may name them freely."""
    parts, family = model.modules(), family_in(model.config)
    bases = (part for part in parts if has_layers(part) and part.base_model is part)
    return [base for base in bases if family_in(base.config) == family]


def connections(module: nn.Module) -> dict[nn.Module, IMConfig]:
    return {layer: config for layer in module.modules() if (config := solver_of(layer).config)}


def running_settings(model: PreTrainedModel) -> IMConfig | None:
    """The settings that would put connections where the model has them now."""
    stack = encoder_layers(model)
    # A layer may be inside a wrapper, as under FSDP.
    found = {n: own for n, layer in enumerate(stack) for own in connections(layer).values()}
    if not found:
        return None
    first, *others = found
    for other in others:
        if replace(found[other], layers=None) != replace(found[first], layers=None):
            raise ImkernError(
                f"Layer {first} has {found[first]}, and layer {other} has {found[other]}. A model "
                "records one setting for all its connections: call imkern.apply on it again."
            )
    everywhere = found[first].layers is None and len(found) == len(stack)
    return replace(found[first], layers=None if everywhere else list(found))


@dataclass(frozen=True)
class _Stack:
    """What a config has to say for the layers to be built again as they are."""

    settings: IMConfig | None
    fields: dict[str, Any]

    @classmethod
    def of(cls, model: PreTrainedModel) -> "_Stack":
        layers, paths = encoder_layers(model), family_of(model).paths
        fields: dict[str, Any] = {"num_hidden_layers": len(layers)}
        if paths.attention_type:
            fields["layer_types"] = [getattr(layer, paths.attention_type) for layer in layers]
            norm = paths.modules["attention_norm"]
            bare = [
                n for n, layer in enumerate(layers) if type(getattr(layer, norm)) is nn.Identity
            ]
            if bare != [0]:
                raise ImkernError(
                    f"The layers without an {norm} are {bare}. transformers builds layer 0 without "
                    "one and all others with one, so this model would load as another. Keep the "
                    "first layer in its place."
                )
        return cls(running_settings(model), fields)

    def config(self, old: PreTrainedConfig) -> PreTrainedConfig:
        """`old` itself if it is true already."""
        settings = self.settings
        new = record.stock_config(old) if settings is None else record.im_config(old, settings)
        for name, value in self.fields.items():
            setattr(new, name, value)
        return old if new.to_dict() == old.to_dict() else new


def _is_involved(model: PreTrainedModel) -> bool:
    return bool(connections(model)) or (hasattr(model.config, KEY) and bool(encoders(model)))


def _is_recorded_in_parts(model: PreTrainedModel) -> bool:
    """Whether a composite model, such as an encoder-decoder, saves each encoder's config."""
    parts = [getattr(model.config, name, None) for name in model.config.sub_configs]
    recorded: set[nn.Module] = set()
    for encoder in filter(has_layers, model.modules()):
        true = _Stack.of(encoder).config(encoder.config)
        if any(part is true for part in parts):
            recorded.update(connections(encoder))
    return recorded == connections(model).keys()


def _read_stack(model: PreTrainedModel) -> _Stack:
    inside = encoders(model)
    stacks = [_Stack.of(encoder) for encoder in inside]
    slots = (slot for encoder in inside for slot in encoder_layers(encoder))
    held = {layer for slot in slots for layer in connections(slot)}
    if held != connections(model).keys() or any(stack != stacks[0] for stack in stacks):
        raise ImkernError(
            f"The config of this {type(model).__name__} cannot record the IM connections inside "
            "it, so it would load without them. Save each encoder with its own save_pretrained, "
            "or save a state_dict and call imkern.apply again after loading it."
        )
    return stacks[0]


def _save_model(save: hooks.Call, model: PreTrainedModel, /, *args: Any, **kwargs: Any) -> Any:
    if getattr(model, "_hf_peft_config_loaded", False):  # transformers saves the adapter alone
        with _recorded_in_adapters(model, getattr(model, "peft_config", {})):
            return save(model, *args, **kwargs)
    if _is_involved(model) and not (model.config.sub_configs and _is_recorded_in_parts(model)):
        stack = _read_stack(model)
        for part in (*encoders(model), model):
            record.replace_config(model, part.config, stack.config(part.config))
    return save(model, *args, **kwargs)


def _save_peft_model(save: hooks.Call, model: Any, /, *args: Any, **kwargs: Any) -> Any:
    with _recorded_in_adapters(model.get_base_model(), model.peft_config):
        return save(model, *args, **kwargs)


@contextmanager
def _recorded_in_adapters(model: nn.Module, adapters: dict[str, Any]) -> Iterator[None]:
    """Records the IM settings in peft's configs for one save, as other models may share those."""
    fields = _adapter_fields(model) if isinstance(model, PreTrainedModel) else None
    before = [(config, lora.recorded(config)) for config in adapters.values()]
    try:
        for config, _ in before:
            lora.record_in(config, fields)
        yield
    finally:
        for config, earlier in before:
            lora.record_in(config, earlier)


def _adapter_fields(model: PreTrainedModel) -> dict[str, Any] | None:
    # After `remove`, an adapter has to say that it runs without the connections of its base.
    if not connections(model) and not (encoders(model) and _names_an_im_model(model.name_or_path)):
        return None
    stack = _read_stack(model)
    own = encoders(model)[0].config
    if stack.settings and stack.config(own) is not own:
        raise ImkernError(
            "This model's layers were deleted, added or moved, and an adapter does not hold its "
            "base model. Save the changed model, load it from there, and add the adapter to that."
        )
    return stack.config(model.config).to_diff_dict() | {"architectures": [type(model).__name__]}


def _names_an_im_model(name: str | None) -> bool:
    if not name:
        return False
    try:
        return KEY in PreTrainedConfig.get_config_dict(name, local_files_only=True)[0]
    except OSError:
        return False


def _wrap_peft() -> None:
    from peft import PeftModel

    hooks.wrap(PeftModel, "save_pretrained", _save_peft_model)


def install() -> None:
    hooks.wrap(PreTrainedModel, "save_pretrained", _save_model)
    hooks.when_peft_is_used(_wrap_peft)
