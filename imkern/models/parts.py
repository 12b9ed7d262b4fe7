"""Reading a stock layer's parts, and refusing a layer that the kernels would not reproduce."""

from operator import attrgetter
from typing import Any, NamedTuple

from torch import Tensor, nn
from transformers.activations import GELUActivation

from imkern.connection.weights import LINEARS, MODULES, NORMS
from imkern.models.families import Family


class Parts(NamedTuple):
    weights: list[Tensor]
    eps: list[float]  # of the two norms
    dropouts: list[float]  # in the order of `Family.dropouts`; 0 where one is off


class UnfusableError(ValueError):
    """The fused kernels never call a layer's submodules, so they would skip a change to one."""

    def __init__(self, path: str, fault: str) -> None:
        super().__init__(
            f"imkern cannot fuse this layer: its {path} {fault}, which the kernels would bypass. "
            "Undo that (for an adapter, merge it), or leave the layer out of IMConfig.layers."
        )


def _part(layer: nn.Module, path: str, kind: type[nn.Module]) -> Any:
    part = attrgetter(path)(layer)
    if type(part) is not kind:
        found = f"{type(part).__module__}.{type(part).__name__}"
        raise UnfusableError(path, f"is a {found} and not a plain {kind.__name__}")
    return part


def _check_unhooked(layer: nn.Module) -> None:
    for path, module in layer.named_modules():
        if module is layer:
            continue
        if "forward" in vars(module):
            raise UnfusableError(path, "has its forward method replaced")
        for hooks in (
            module._forward_pre_hooks,
            module._forward_hooks,
            module._backward_pre_hooks,
            module._backward_hooks,
        ):
            # transformers hooks attention modules to record what `output_attentions` asks for.
            if any(getattr(h, "__name__", "") != "output_capturing_hook" for h in hooks.values()):
                raise UnfusableError(path, "has a hook")


def read_parts(layer: nn.Module, family: Family) -> Parts:
    """Called for every forward pass, since modules can be swapped or hooked at any time."""
    modules = {name: _part(layer, family.modules[name], nn.Linear) for name in LINEARS}
    modules |= {name: _part(layer, family.modules[name], nn.LayerNorm) for name in NORMS}
    _check_unhooked(layer)
    activation = attrgetter(family.activation)(layer)
    if type(activation) is not GELUActivation:
        raise ValueError(
            f"imkern's kernels compute the exact GELU, but this layer's activation is {activation}."
        )
    weights = []
    for name in MODULES:
        for kind in ("weight", "bias"):
            weights.append(tensor := getattr(modules[name], kind))
            if tensor is None or not tensor.is_floating_point():
                raise UnfusableError(family.modules[name], f"has no floating-point {kind}")
    dropouts = [_part(layer, path, nn.Dropout) if path else None for path in family.dropouts]
    return Parts(
        weights,
        [modules[name].eps for name in NORMS],
        [dropout.p if dropout and dropout.training else 0.0 for dropout in dropouts],
    )
