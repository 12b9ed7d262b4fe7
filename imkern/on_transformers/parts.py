"""Reading a stock layer's parts, and noticing a layer that the kernels would not reproduce."""

from typing import Any

import torch
from torch import Tensor, nn

from imkern.on_torch.autograd.layer import Layer
from imkern.on_torch.autograd.low_rank import Adapter
from imkern.on_transformers import lora
from imkern.runtime.blocks.block import LayerSettings
from imkern.runtime.folders.families import INTERLEAVED, LOCAL, Paths, UnfusableError
from imkern.runtime.folders.specs import KERNEL_ACTIVATIONS, deinterleaved
from imkern.runtime.solvers.solver import Solver

LIBRARIES = ("transformers.", "torch.nn.")
# These change no result: transformers' recorder of hidden states, and `fuse`'s lookup of words.
_INERT_HOOKS = "output_capturing_hook", "_look_up_again"
_ACTIVATIONS = {
    **{"GELUActivation": "gelu", "NewGELUActivation": "gelu_new", "GELUTanh": "gelu_new"},
    **{"FastGELUActivation": "gelu_fast", "AccurateGELUActivation": "gelu_accurate"},
    **{"SiLUActivation": "silu", "SiLU": "silu", "ReLU": "relu", "Tanh": "tanh"},
}


def _plain(module: Any, path: str, kind: type[nn.Module]) -> Any:
    found = f"{type(module).__module__}.{type(module).__name__}"
    debertas = found == "transformers.models.deberta.modeling_deberta.DebertaLayerNorm"
    if type(module) is not kind and not (debertas and kind is nn.LayerNorm):
        raise UnfusableError(f"its {path} is a {found} and not a plain {kind.__name__}")
    return module


def eps_of(norm: Any) -> float:
    eps: float = norm.eps if type(norm) is nn.LayerNorm else norm.variance_epsilon
    return eps


def activation_name(module: object) -> str:
    """Its name in transformers' configs if the kernels have it, and otherwise that of its class."""
    kind = type(module)
    if not kind.__module__.startswith(LIBRARIES):
        return f"{kind.__module__}.{kind.__name__}"
    return _ACTIVATIONS.get(kind.__name__, kind.__name__)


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
            if getattr(hook, "__name__", "") not in _INERT_HOOKS:
                raise UnfusableError(f"its {path} has a hook")


def unwrapped(module: Any, path: str, kind: type[nn.Module]) -> tuple[Any, Tensor]:
    """The plain module, and its weight with any LoRA adapter added."""
    base = _base(module, path, kind)
    if lora.is_training(module) and any(p > 0 for p, _, _ in lora.terms(module)):
        raise UnfusableError(f"its {path} is in training mode, with lora_dropout above 0")
    return base, base.weight if base is module else lora.adapted_weight(module)


def _base(module: Any, path: str, kind: type[nn.Module]) -> Any:
    adapted = lora.is_lora(module)
    if adapted and (obstacle := lora.obstacle(module)):
        raise UnfusableError(f"its {path} {obstacle}")
    base = _plain(module.base_layer if adapted else module, path, kind)
    for name, tensor in (("weight", base.weight), ("bias", base.bias)):
        if name == "weight" if tensor is None else not tensor.is_floating_point():
            raise UnfusableError(f"its {path} has no floating-point {name}")
    return base


def _dropout(found: dict[str, nn.Module], path: str | None) -> float:
    if path is None or type(found.get(path)) is nn.Identity:
        return 0.0
    owner, _, name = path.rpartition(".")
    if path not in found and isinstance(p := getattr(found.get(owner), name, None), int | float):
        return float(p) if found[owner].training else 0.0
    dropout = _plain(found.get(path), path, nn.Dropout)
    return float(dropout.p) if dropout.training else 0.0


def attention_type(layer: nn.Module, paths: Paths) -> str | None:
    return getattr(layer, paths.attention_type) if paths.attention_type else None


def window(layer: Any, paths: Paths) -> int | None:
    """The radius of the layer's attention, if that is local."""
    return layer.config.sliding_window if attention_type(layer, paths) == LOCAL else None


def read_layer(layer: nn.Module, paths: Paths, heads: int, solver: Solver, backend: str) -> Layer:
    """Reads a layer for one forward pass, since modules can be swapped or hooked at any time.

    It copies no weight, but in eval mode adds LoRA to its base. The products follow autocast.
    The tables of any relative positions lie outside the layer, so the caller adds them.
    """
    found, block = dict(layer.named_modules(remove_duplicate=False)), paths.block
    for path, module in found.items():
        if path:
            check_unhooked(path, module)
    if (activation := activation_name(found.get(paths.activation))) not in KERNEL_ACTIVATIONS:
        raise UnfusableError(f"its {paths.activation} is a {activation}, which the kernels lack")
    tensors: list[Any] = []
    sites: dict[tuple[str, int], int] = {}
    bases, adapters = {}, []
    for name in block.MODULES:
        path, kind = paths.modules[name], nn.LayerNorm if name in block.NORMS else nn.Linear
        if name in block.OPTIONAL and type(found.get(path)) is nn.Identity:
            tensors += [None, None]
            continue
        if lora.is_training(own := found.get(path)):
            bases[name] = _base(own, path, kind)
            weight = bases[name].weight
            for number, (p, a, b) in enumerate(lora.terms(own)):
                outputs: Any = deinterleaved(b, heads, name)[0] if path == INTERLEAVED else b
                site = sites.setdefault((path, number), len(sites))
                adapters.append(Adapter(name, p, site, a, outputs))
        else:
            bases[name], weight = unwrapped(own, path, kind)
        if path == INTERLEAVED:
            rows, bias = deinterleaved(weight, heads, name)
            tensors += [rows, bias and getattr(found[path.rpartition(".")[0]], bias)]
        else:
            tensors += [weight, bases[name].bias]
    eps = tuple(eps_of(bases[name]) if name in bases else 0.0 for name in block.NORMS)
    dropouts = tuple(_dropout(found, path) for path in paths.dropouts)
    rotary = (attention_type(layer, paths) or "") if paths.positions == "rotary" else None
    settings = LayerSettings(
        heads, eps, dropouts, window(layer, paths), rotary, KERNEL_ACTIVATIONS[activation]
    )
    dtype = product_dtype(bases["down"].weight.dtype, bases["down"].weight.device)
    return Layer(block, settings, tensors, solver, backend, dtype, adapters=adapters)


def product_dtype(own: torch.dtype, device: torch.device) -> torch.dtype:
    if device.type != "meta" and torch.is_autocast_enabled(device.type) and own != torch.float64:
        return torch.get_autocast_dtype(device.type)
    return own
