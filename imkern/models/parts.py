"""Reading a stock layer's parts, and noticing a layer that the kernels would not reproduce."""

from typing import Any, NamedTuple

import torch
from torch import Tensor, nn
from transformers.activations import GELUActivation

from imkern.connection.weights import MODULES, NORMS
from imkern.models import lora
from imkern.models.families import Paths


class Parts(NamedTuple):
    weights: list[Tensor]
    dtype: torch.dtype  # of the base weights
    eps: list[float]  # of the two norms
    dropouts: list[float]  # in the order of `Paths.dropouts`; 0 where one is off


class UnfusableError(ValueError):
    """The kernels never call a layer's submodules, so they would skip a change to one."""


def _plain(module: Any, path: str, kind: type[nn.Module]) -> Any:
    if type(module) is not kind:
        found = f"{type(module).__module__}.{type(module).__name__}"
        raise UnfusableError(f"its {path} is a {found} and not a plain {kind.__name__}")
    return module


def check_unhooked(path: str, module: nn.Module) -> None:
    if "forward" in module.__dict__:
        raise UnfusableError(f"its {path} has its forward method replaced")
    for hooks in (
        module._forward_pre_hooks,
        module._forward_hooks,
        module._backward_pre_hooks,
        module._backward_hooks,
    ):
        for hook in hooks.values():
            # transformers hooks modules to record hidden states and attentions.
            if getattr(hook, "__name__", "") != "output_capturing_hook":
                raise UnfusableError(f"its {path} has a hook")


def _unwrap(module: Any, path: str, kind: type[nn.Module]) -> tuple[Any, Tensor]:
    """The plain module, and its weight with any LoRA adapter added."""
    adapted = lora.is_lora(module)
    if adapted and (obstacle := lora.obstacle(module)):
        raise UnfusableError(f"its {path} {obstacle}")
    base = _plain(module.base_layer if adapted else module, path, kind)
    for name, tensor in (("weight", base.weight), ("bias", base.bias)):
        if tensor is None or not tensor.is_floating_point():
            raise UnfusableError(f"its {path} has no floating-point {name}")
    return base, lora.adapted_weight(module) if adapted else base.weight


def read_parts(layer: nn.Module, paths: Paths | None) -> Parts:
    """Called for every forward pass, since modules can be swapped or hooked at any time."""
    if paths is None:
        raise UnfusableError("its attention uses relative positions")
    found = dict(layer.named_modules(remove_duplicate=False))
    for path, module in found.items():
        if path:
            check_unhooked(path, module)
    _plain(found.get(paths.activation), paths.activation, GELUActivation)
    weights, bases = [], {}
    for name in MODULES:
        path, kind = paths.modules[name], nn.LayerNorm if name in NORMS else nn.Linear
        bases[name], weight = _unwrap(found.get(path), path, kind)
        weights += [weight, bases[name].bias]
    dropouts = [_plain(found.get(p), p, nn.Dropout) if p else None for p in paths.dropouts]
    return Parts(
        weights,
        bases["query"].weight.dtype,
        [bases[name].eps for name in NORMS],
        [d.p if d is not None and d.training else 0.0 for d in dropouts],
    )
