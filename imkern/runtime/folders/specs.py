"""Reading a `ModelSpec` by a family's table entry, from a live model or from a file alike."""

from functools import cache, partial
from typing import Any, Protocol

import numpy

from imkern.runtime.arrays import Array, DType, as_dtype
from imkern.runtime.blocks.block import LayerSettings
from imkern.runtime.contract import Norm
from imkern.runtime.engine.spec import (
    Convolution,
    Dense,
    Embeddings,
    HeadSpec,
    LayerSpec,
    ModelSpec,
    Module,
    Step,
)
from imkern.runtime.folders import positions
from imkern.runtime.folders.families import (
    ALBERT,
    INTERLEAVED,
    LOCAL,
    Family,
    Part,
    UnfusableError,
    setting,
)
from imkern.runtime.solvers.config import IMConfig

KERNEL_ACTIVATIONS = {
    **dict.fromkeys(("gelu", "gelu_python"), "gelu"),
    **dict.fromkeys(("gelu_new", "gelu_pytorch_tanh", "gelu_fast", "gelu_accurate"), "gelu_tanh"),
    **dict.fromkeys(("silu", "swish"), "silu"),
    **{"relu": "relu", "tanh": "tanh"},
}
"""The contract's `ACTIVATIONS`, by their names in transformers."""


class Parts(Protocol):
    """A model's modules, by their paths without the base model's name.

    Each method raises `UnfusableError` if the module is missing, or is not a plain one.
    """

    @property
    def config(self) -> Any: ...

    @property
    def family(self) -> Family: ...

    @property
    def dtype(self) -> DType: ...

    @property
    def depth(self) -> int: ...

    def linear(self, path: str) -> tuple[Array, Array | None]: ...

    def table(self, path: str) -> Array: ...

    def words(self) -> Array | None:
        """The words' embeddings, or None if their module is not a plain table."""

    def norm(self, path: str) -> Norm: ...

    def tensor(self, path: str) -> Array | None:
        """A parameter or a buffer, by its own path."""

    def activation(self, path: str | None, configured: Any) -> Any:
        """The activation's name in transformers. A live model's module overrides its config."""

    def layer(self, path: str, number: int) -> tuple[IMConfig | None, str | None, bool]:
        """Its connection, its kind of attention, and whether it lacks its `OPTIONAL` norm."""


def _activation(parts: Parts, path: str | None, key: Any) -> str:
    name = parts.activation(path, setting(parts.config, key))
    if not isinstance(name, str) or name not in KERNEL_ACTIVATIONS:
        raise UnfusableError(f"its activation is {name!r}, which the kernels lack")
    return KERNEL_ACTIVATIONS[name]


def _step(parts: Parts, part: Part) -> Step:
    if part.is_norm:
        return parts.norm(part.path)
    activation = part.activation and _activation(parts, part.module, part.activation)
    return Dense(*parts.linear(part.path), activation)


def _embeddings(parts: Parts, width: int) -> Embeddings:
    config, family = parts.config, parts.family
    typed = family.has_types and config.type_vocab_size > 0
    placed = family.positions != "rotary" and getattr(config, "position_biased_input", True)
    steps = (p for p in family.embeddings if not p.projects or width != config.hidden_size)
    return Embeddings(
        parts.words(),
        parts.table("embeddings.token_type_embeddings") if typed else None,
        parts.table("embeddings.position_embeddings") if placed else None,
        tuple(_step(parts, part) for part in steps),
        setting(config, family.padding_id),
    )


def deinterleaved(weight: Array, heads: int, name: str) -> tuple[Array, str | None]:
    """The rows for q, k or v of DeBERTa's one Linear, and the name of any bias beside it."""
    if len(weight) % (3 * heads):
        raise UnfusableError(f"its {INTERLEAVED} does not have three parts for each head")
    rows = weight.reshape(heads, 3, -1, weight.shape[1])[:, ("query", "key", "value").index(name)]
    return rows.reshape(-1, weight.shape[1]), None if name == "key" else f"{name[0]}_bias"


def _interleaved(parts: Parts, path: str, name: str) -> tuple[Array, Array | None]:
    weight, bias = deinterleaved(parts.linear(path)[0], parts.config.num_attention_heads, name)
    return weight, parts.tensor(f"{path.rpartition('.')[0]}.{bias}") if bias else None


def _layer(parts: Parts, path: str, number: int, relative: positions.ForLayer) -> LayerSpec:
    config, family, paths = parts.config, parts.family, parts.family.paths
    block, (connection, kind, bare) = paths.block, parts.layer(path, number)
    modules, eps = dict[str, Module](), dict.fromkeys(block.NORMS, 0.0)
    for name in (name for name in block.MODULES if not (bare and name in block.OPTIONAL)):
        own = f"{path}.{paths.modules[name]}"
        if name in block.NORMS:
            gain, bias, eps[name], _ = parts.norm(own)
            modules[name] = Module(name, gain, bias)
        elif paths.modules[name] == INTERLEAVED:
            modules[name] = Module(name, *_interleaved(parts, own, name))
        else:
            modules[name] = Module(name, *parts.linear(own))
    activation = _activation(parts, f"{path}.{paths.activation}", family.activation)
    window = config.sliding_window if kind == LOCAL else None
    rotary = (kind or "") if family.positions == "rotary" else None
    heads, dtype = config.num_attention_heads, as_dtype(modules["down"].weight.dtype)
    settings = LayerSettings(heads, (*eps.values(),), (0.0, 0.0, 0.0), window, rotary, activation)
    tables = relative(path, modules)
    return LayerSpec(block.name, settings, (*modules.values(),), connection, dtype, tables)


def _layers(parts: Parts) -> tuple[LayerSpec, ...]:
    config, stack = parts.config, parts.family.stack
    read = partial(_layer, parts, relative=positions.relative(parts))
    if parts.family is not ALBERT:
        return tuple(read(f"{stack}.{number}", number) for number in range(parts.depth))
    depth, shared = config.num_hidden_layers, cache(read)  # so that each weight is packed once
    return tuple(
        shared(f"{stack}.{int(turn / (depth / config.num_hidden_groups))}.albert_layers.{inner}", 0)
        for turn in range(depth)
        for inner in range(config.inner_group_num)
    )


def _convolution(parts: Parts) -> Convolution | None:
    config = parts.config
    if parts.family.name != "DebertaV2" or (size := getattr(config, "conv_kernel_size", 0)) <= 0:
        return None
    weight, bias = parts.linear("encoder.conv.conv")  # [outputs, inputs of a group, size]
    if size % 2 == 0 or weight.shape[2:] != (size,):
        raise UnfusableError(f"its conv_kernel_size={size} is even, or is not that of its weight")
    groups, (outputs, inputs, _) = getattr(config, "conv_groups", 1), weight.shape
    if groups < 1 or outputs % groups:
        raise UnfusableError(f"its conv_groups={groups} do not divide its width")
    shape = groups, outputs // groups, size, groups, inputs
    taps: Any = (
        numpy.zeros(shape, weight.dtype)
        if isinstance(weight, numpy.ndarray)
        else weight.new_zeros(shape)
    )
    for group, own in enumerate(weight.reshape(groups, -1, inputs, size)):
        taps[group, :, :, group] = own.swapaxes(1, 2)
    activation = _activation(parts, None, getattr(config, "conv_act", "tanh"))
    dense = Dense(taps.reshape(outputs, -1), bias, activation)
    return Convolution(size // 2, dense, parts.norm("encoder.conv.LayerNorm"))


def encoder_spec(parts: Parts) -> ModelSpec:
    """The base model, without any pooler."""
    config, family = parts.config, parts.family
    projects = any(not part.is_norm for part in family.embeddings)
    width = (
        getattr(config, "embedding_size", config.hidden_size) if projects else config.hidden_size
    )
    if not (layers := _layers(parts)):
        raise UnfusableError("it has no layers")
    kinds = dict.fromkeys(layer.settings.rotary for layer in layers)
    return ModelSpec(
        width,
        as_dtype(parts.dtype),
        _embeddings(parts, width),
        layers,
        tuple(positions.frequencies(parts, kind) for kind in kinds if kind is not None),
        _convolution(parts),
        parts.norm(family.final_norm) if family.final_norm else None,
    )


def head_spec(parts: Parts, kind: str) -> HeadSpec:
    """`kind` ends the name of a class of transformers. That of a base model means its pooler."""
    family = parts.family
    if kind == "ForTokenClassification":
        return HeadSpec((), tuple(_step(parts, part) for part in family.tagger))
    if kind == "Model" and family.pooler:
        return HeadSpec(("first",), (_step(parts, family.pooler),))
    pooling = getattr(parts.config, "classifier_pooling", "cls") if family.final_norm else "cls"
    if kind != "ForSequenceClassification" or pooling not in ("cls", "mean"):
        raise UnfusableError("imkern does not know its head")
    steps = tuple(_step(parts, part) for part in family.classifier)
    return HeadSpec(("first" if pooling == "cls" else pooling,), steps)
