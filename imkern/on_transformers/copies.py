"""A model as it would be saved: without the wrappers and hooks that were put on the object."""

import copy
from collections import OrderedDict
from collections.abc import Collection
from functools import partial
from inspect import isfunction
from types import MethodType
from typing import Any, TypeVar

import torch
from torch import nn

from imkern.runtime.folders.weights import COMPILED, saved_name

Model = TypeVar("Model", bound=nn.Module)

_ACCELERATE_STATE = ("_original_forward", "_old_forward", "_hf_hook")
_HOOKS = ("_forward_pre_hooks", "_forward_hooks", "_backward_pre_hooks", "_backward_hooks")


def uncompiled(model: Model) -> Model:
    """The module that `torch.compile` was given, or else `model`."""
    inner: Any = model._modules.get(COMPILED) if isinstance(model, nn.Module) else None
    return model if inner is None else uncompiled(inner)


def saved_parameters(model: nn.Module) -> dict[str, nn.Parameter]:
    """By the names that they have without `torch.compile`."""
    return {saved_name(name): weight for name, weight in model.named_parameters()}


def shared_copy(model: Model, own: Collection[str] = ()) -> Model:
    """A copy that computes what the saved weights do, in eval mode and without gradients.

    It shares the weights' memory, but for those that `own` names, and those that were made in
    inference mode, which autograd would refuse. `left_out` lists what it lacks.
    """

    def data(name: str, weight: nn.Parameter) -> torch.Tensor:
        refused = weight.is_inference() and not torch.is_inference_mode_enabled()
        return weight.data.clone() if name in own or refused else weight.data

    # deepcopy takes an object's entry in its memo for that object's copy.
    memo: dict[int, Any] = {
        id(weight): nn.Parameter(data(name, weight), False)
        for name, weight in saved_parameters(model).items()
    }
    modules = [module for module in model.modules() if uncompiled(module) is module]
    for module in modules:
        memo |= {id(vars(module)[name]): None for name in replaced_methods(module)}
        memo |= {id(vars(module)[kind]): OrderedDict() for kind in _HOOKS}
    for module in reversed(list(model.modules())):  # each before the one that holds it
        if uncompiled(module) is not module:
            memo[id(module)] = copy.deepcopy(uncompiled(module), memo)
    result = copy.deepcopy(model, memo)
    for module in modules:
        other = memo[id(module)]
        for name in (*replaced_methods(module), *_ACCELERATE_STATE):
            vars(other).pop(name, None)
        for kind in _HOOKS:
            kept = {key: hook for key, hook in vars(module)[kind].items() if _is_built_in(hook)}
            vars(other)[kind].update({key: copy.deepcopy(hook, memo) for key, hook in kept.items()})
        if placing := _placing_hook(module):
            from accelerate.hooks import add_hook_to_module

            add_hook_to_module(other, copy.copy(placing))
    return result.eval()


def _placing_hook(module: nn.Module) -> Any:
    """A device_map's, or None."""
    if (hook := vars(module).get("_hf_hook")) is None:
        return None
    from accelerate.hooks import AlignDevicesHook  # slow, and other models do without accelerate

    return hook if isinstance(hook, AlignDevicesHook) else None


def left_out(model: nn.Module) -> list[str]:
    """What may change the model's outputs, and is in neither its files nor `shared_copy`."""
    found = []
    for name, module in model.named_modules():
        where = saved_name(name) or "the model"
        if uncompiled(module) is not module or module._compiled_call_impl is not None:
            found.append(f"torch.compile on {where}")
        if uncompiled(module) is module:
            placed = {"forward"} if only_placed(module) else set()
            for method in sorted(set(replaced_methods(module)) - placed):
                what = "torch.compile" if only_compiled(module, method) else "a wrapper"
                found.append(f"{what} on {where}'s {method}")
        if has_forward_hooks(module):
            found.append(f"a forward hook on {where}")
    return found


def replaced_methods(module: nn.Module) -> list[str]:
    return [
        name
        for name, value in vars(module).items()
        if name == "forward" or (callable(value) and isfunction(getattr(type(module), name, None)))
        if not _is_own_method(module, value)
    ]


def _is_own_method(module: nn.Module, value: Any) -> bool:
    """Unwrapping, and some constructors, leave one in the object's attributes."""
    function = getattr(type(module), getattr(value, "__name__", ""), None)
    return isfunction(function) and value == MethodType(function, module)


def only_placed(module: nn.Module) -> bool:
    """Whether a device_map's hook, which only moves tensors, is all that wraps its forward."""
    return (
        _placing_hook(module) is not None
        and _is_own_method(module, vars(module)["_old_forward"])
        and isinstance(module.forward, partial)
        and module.forward.func.__module__ == "accelerate.hooks"
    )


def only_compiled(module: nn.Module, method: str) -> bool:
    """Whether what replaces the method is its own, after torch.compile."""
    own = MethodType(getattr(type(module), method), module)
    return bool(getattr(vars(module)[method], "_torchdynamo_orig_callable", None) == own)


def has_forward_hooks(module: nn.Module) -> bool:
    """Whether it has any that may change its outputs."""
    hooks = [*module._forward_pre_hooks.values(), *module._forward_hooks.values()]
    return not all(map(_is_built_in, hooks))


def _is_built_in(hook: object) -> bool:
    """imkern's hooks come back on loading. Of transformers' own, only NEFTune changes an output."""
    module = str(getattr(hook, "__module__", ""))
    return module.startswith(("imkern.", "transformers.")) and not module.endswith(".neftune")
