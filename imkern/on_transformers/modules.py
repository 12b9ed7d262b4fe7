"""Reading a live model, and noticing whatever in it the kernels would pass over."""

import warnings
from collections.abc import Iterable
from dataclasses import replace
from functools import partial
from typing import Any

import torch
from torch import Tensor, nn
from transformers import PreTrainedModel

from imkern.on_torch.autograd.layer import Layer
from imkern.on_torch.engine.interpreter import tensor_of
from imkern.on_transformers import copies
from imkern.on_transformers.layer import FusedLayer, solver_of
from imkern.on_transformers.left_padding import reads_first_token_only
from imkern.on_transformers.parts import (
    LIBRARIES,
    activation_name,
    attention_type,
    check_unhooked,
    eps_of,
    product_dtype,
    read_layer,
    unwrapped,
)
from imkern.runtime.arrays import array_types, as_dtype
from imkern.runtime.contract import Norm
from imkern.runtime.engine.spec import FIRST_TOKEN, ModelSpec, Module, Projection, mapped
from imkern.runtime.folders import positions
from imkern.runtime.folders.families import UnfusableError, encoder_layers, served_family
from imkern.runtime.folders.specs import encoder_spec, head_spec
from imkern.runtime.solvers.config import IMConfig


def named_backend(model: nn.Module) -> str:
    """The back end that the model's fused layers were given, or "auto"."""
    fused = (module for module in model.modules() if isinstance(module, FusedLayer))
    return next((layer.im_setup.backend for layer in fused), "auto")


def read_layers(model: PreTrainedModel, backend: str | None = None) -> list[Layer]:
    """The model's layers, on its own weights. Raises `UnfusableError`."""
    family, relative = served_family(model.config), positions.relative(_Modules(model))
    layers, backend, heads = [], backend or named_backend(model), model.config.num_attention_heads
    for number, module in enumerate(encoder_layers(model)):
        check_unhooked(f"layer {number}", module)
        if not family.has_class_of(module):
            raise UnfusableError(f"its layer {number} is not transformers' {family.layer_class}")
        layer = read_layer(module, family.paths, heads, solver_of(module), backend)
        tensors: list[Any] = [t if t is None else t.detach() for t in layer.tensors]
        modules = map(Module, layer.block.MODULES, tensors[::2], tensors[1::2])
        tables = relative(f"{family.stack}.{number}", {own.name: own for own in modules})
        on_device = partial(tensor_of, device=tensors[0].device)
        tables = mapped(tables, (*array_types(), Projection), on_device)
        layers.append(replace(layer, tensors=tensors, relative=tables))
    return layers


class _Modules:
    """The `specs.Parts` of a live model. It keeps track of those that were read."""

    def __init__(self, model: Any) -> None:
        self.config, self.family = model.config, served_family(model.config)
        self.dtype = as_dtype(model.dtype)
        base, pooler = model.base_model, self.family.pooler
        self._found: dict[str, Any] = dict(base.named_modules(remove_duplicate=False))
        del self._found[""]
        # What comes after the last hidden states belongs to the head.
        self.encoder = [path for path in self._found if not (pooler and path.startswith("pooler"))]
        for name, child in () if base is model else model._modules.items():
            if child is not base and child is not None:
                self._found |= child.named_modules(prefix=name, remove_duplicate=False)
        self.head = self._found.keys() - self.encoder
        self._read: set[str] = set()
        self.depth = len(self._found.get(self.family.stack, ()))

    def _take(self, path: str, kind: type[nn.Module]) -> tuple[Any, Tensor]:
        module: Any = self._found.get(path)
        if path == "encoder.conv.conv":
            kind = type(module) if type(module).__module__.startswith(LIBRARIES) else kind
        if kind is nn.Embedding and (type(module) is not kind or module.max_norm is not None):
            raise UnfusableError(f"its {path} is not a plain Embedding")
        plain = (module, module.weight) if kind is nn.Embedding else unwrapped(module, path, kind)
        parts = module.named_modules(prefix=path) if module._modules else [(path, module)]
        for inner, part in parts:
            # A device_map's hook on a head only moves tensors, unless it offloads the weights.
            placed = "_hf_hook" in vars(part) and inner in self.head and copies.only_placed(part)
            if not placed or part._hf_hook.offload or copies.has_forward_hooks(part):
                check_unhooked(inner, part)
            self._read.add(inner)
        return plain

    def linear(self, path: str) -> tuple[Tensor, Tensor | None]:
        base, weight = self._take(path, nn.Linear)
        return weight, base.bias

    def table(self, path: str) -> Tensor:
        return self._take(path, nn.Embedding)[1]

    def words(self) -> Tensor | None:
        try:
            return self.table(path := self.family.words)
        except UnfusableError:
            if path not in self._found:
                raise
        self._read.update(name for name, _ in self._found[path].named_modules(prefix=path))
        return None

    def norm(self, path: str) -> Norm:
        base, weight = self._take(path, nn.LayerNorm)
        return Norm(weight, base.bias, eps_of(base), None)

    def tensor(self, path: str) -> Tensor | None:
        owner, _, name = path.rpartition(".")
        return getattr(self._found.get(owner), name, None)

    def activation(self, path: str | None, configured: Any) -> Any:
        if path is None:
            return configured
        if (module := self._found.get(path)) is not None:
            check_unhooked(path, module)
            self._read.add(path)
        return activation_name(module)

    def layer(self, path: str, number: int) -> tuple[IMConfig | None, str | None, bool]:
        module, family = self._found.get(path), self.family
        if module is None or not family.has_class_of(module):
            raise UnfusableError(f"its layer {number} is not transformers' {family.layer_class}")
        optional = (f"{path}.{family.paths.modules[name]}" for name in family.paths.block.OPTIONAL)
        bare = any(type(self._found.get(own)) is nn.Identity for own in optional)
        return solver_of(module).config, attention_type(module, family.paths), bare

    def check_the_rest(self, paths: Iterable[str]) -> None:
        """The kernels call no module, so each one that was not read must make no difference."""
        for path in paths:
            if path in self._read:
                continue
            check_unhooked(path, module := self._found[path])
            kind = getattr(module, "stock_class", type(module))
            holds = module._modules and kind is not nn.Sequential
            inert = kind in (nn.Dropout, nn.Identity) or path == "rotary_emb"
            if not (kind.__module__.startswith(LIBRARIES) and (holds or inert)):
                raise UnfusableError(
                    f"its {path} is a {kind.__name__}, which the kernels would skip"
                )


def warn_of_autocast() -> None:
    message = "optimize leaves out the autocast that accelerate put on this model."
    warnings.warn(message, RuntimeWarning, stacklevel=1)


def _check_wrappers(model: PreTrainedModel) -> None:
    """torch.compile's changes nothing. accelerate's autocast outlasts the training it was for."""
    for name, module in ("top module", model), ("base model", model.base_model):
        if "forward" in vars(module) and "forward" in copies.replaced_methods(module):
            if "_original_forward" in vars(module):
                warn_of_autocast()
            elif not copies.only_compiled(module, "forward"):
                raise UnfusableError(f"its {name} has its forward method replaced")
    base = model.base_model
    if copies.has_forward_hooks(base) or not type(base).forward.__module__.startswith(
        "transformers."
    ):
        raise UnfusableError("its base model has a hook, or a forward method of its own")


@torch.no_grad()
def read_spec(model: Any) -> tuple[ModelSpec, bool]:
    """The model as it is now, and whether that has all of it. If not, its head must run on top.

    It copies no weight, but adds any LoRA adapter to its base. Raises `UnfusableError`.
    """
    parts = _Modules(model)
    _check_wrappers(model)
    spec = encoder_spec(parts)
    parts.check_the_rest(parts.encoder)
    products = as_dtype(product_dtype(spec.layers[0].dtype.in_torch, model.device))
    if products != spec.layers[0].dtype:  # under autocast
        spec = spec._replace(layers=tuple(layer._replace(dtype=products) for layer in spec.layers))
    kind, is_base = type(model), model.base_model is model
    if is_base and getattr(model, "pooler", None) is None:
        return spec, True
    try:
        own = not kind.__module__.startswith("transformers.")
        if not is_base and (own or copies.has_forward_hooks(model)):
            raise UnfusableError("its head is its own")
        head = head_spec(
            parts, "Model" if is_base else kind.__name__.removeprefix(parts.family.name)
        )
        parts.check_the_rest(parts.head)
    except UnfusableError:
        return spec.with_head(FIRST_TOKEN) if reads_first_token_only(model) else spec, False
    return spec._replace(head=head, hidden=is_base), True
