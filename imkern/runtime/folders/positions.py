"""The tables of relative and rotary positions, which depend on the weights and config alone."""

import math
from collections.abc import Callable, Mapping, Sequence
from functools import cache
from typing import Any

import numpy
from numpy import float32

from imkern.runtime.arrays import DType, HostArray, as_numpy, cast
from imkern.runtime.contract import Relative
from imkern.runtime.engine.spec import Dense, Frequencies, Module, Projection
from imkern.runtime.folders.families import IM_PREFIX, Paths, UnfusableError

ForLayer = Callable[[str, Mapping[str, Module]], Relative | None]
"""From a layer's path and its modules."""

# "dynamic" changes only past the model's positions, and such a text is refused.
_FIXED_ROTATIONS = ("default", "linear", "dynamic", "yarn", "llama3")


def frequencies(parts: Any, kind: str) -> Frequencies:
    """`kind` is a kind of attention, or empty if all layers turn alike."""
    config = parts.config
    parameters = config.rope_parameters[kind] if kind else config.rope_parameters
    rotation, width = parameters["rope_type"], config.hidden_size // config.num_attention_heads
    if rotation not in _FIXED_ROTATIONS:
        raise UnfusableError(f"it has rope_type={rotation!r}, which imkern's attention lacks")
    values: Any
    if plain := rotation in ("default", "dynamic"):
        values, factor = _default_frequencies(parameters["rope_theta"], width), 1.0
    else:
        from transformers import AutoConfig
        from transformers.modeling_rope_utils import ROPE_INIT_FUNCTIONS

        family = config.model_type.removeprefix(IM_PREFIX)  # a checkpoint's config is not theirs
        config = AutoConfig.for_model(**config.to_dict() | {"model_type": family})
        values, factor = ROPE_INIT_FUNCTIONS[rotation](config, layer_type=kind or None)
    # A live model's own, which a cast of the model rounds. On the CPU, those that differ from ours
    # only in their last bit give way, so that a model and its file give the same bits.
    own = parts.tensor(f"rotary_emb.{kind}_inv_freq" if kind else "rotary_emb.inv_freq")
    if own is not None and own.is_cpu and plain and own.shape == values.shape:
        own = None if numpy.allclose(cast(as_numpy(own), DType.FLOAT32), values, 3e-7, 0) else own
    return Frequencies(kind, values if own is None else own, float(factor))


@cache
def _default_frequencies(theta: float, width: int) -> HostArray:
    exponents = numpy.arange(0, width, 2, dtype=float32) / width
    return 1 / float32(float(float32(theta)) ** exponents.astype(float))  # type: ignore[return-value]


def relative(parts: Any) -> ForLayer:
    if parts.family.positions == "disentangled":
        return _disentangled(parts)
    if parts.family.positions != "bias":
        return lambda path, modules: None
    config, bias = parts.config, parts.table("encoder.relative_attention_bias")
    if len(bias) < MPNET_BUCKETS:
        raise UnfusableError(f"its relative bias has fewer than {MPNET_BUCKETS} buckets")
    scale = (config.hidden_size // config.num_attention_heads) ** -0.5
    return lambda path, modules: Relative(scale, _mpnet_buckets(), bias)


MPNET_BUCKETS, MPNET_RADIUS = 32, 128  # transformers takes neither from the config


def _log(values: HostArray | float) -> HostArray:
    """In fp32 as transformers takes it, since a bucket's edge can depend on the last bit."""
    return numpy.asarray(numpy.log(float32(values), dtype=float), float32)


@cache
def _mpnet_buckets() -> HostArray:
    """Half are for keys after the query. Of each half, half are exact and half logarithmic."""
    distances = numpy.arange(-MPNET_RADIUS, MPNET_RADIUS + 1)
    size, half, exact = abs(distances), MPNET_BUCKETS // 2, MPNET_BUCKETS // 4
    share = _log(size.clip(1) / exact) / float32(math.log(MPNET_RADIUS / exact))
    far = (exact + (share * (half - exact)).astype(int)).clip(max=half - 1)
    buckets: HostArray = numpy.where(size < exact, size, far) + half * (distances < 0)
    return buckets


@cache
def _deberta_buckets(logarithmic: int, farthest: int) -> HostArray:
    """The bucket of each distance. Of a side's `logarithmic` buckets, half are exact."""
    span = logarithmic if logarithmic > 0 else farthest
    radius = 2 * max(span, farthest)  # beyond which the bucket no longer changes
    buckets = distances = numpy.arange(-radius, radius + 1)
    if logarithmic > 0:
        exact, size = logarithmic // 2, abs(distances)
        share = _log(size.clip(1) / exact) / _log((farthest - 1) / exact)
        far = (numpy.ceil(share * (exact - 1)) + exact).astype(int) * numpy.sign(distances)
        buckets = numpy.where(size <= exact, distances, far)
    return (buckets + span).clip(0, 2 * span - 1)


def deberta_scale(terms: Sequence[str], width: int, first_version: bool) -> float:
    """Of its scores, given its `pos_att_type` and a head's width."""
    count = len(terms) if first_version else ("c2p" in terms) + ("p2c" in terms)
    return 1 / float(numpy.sqrt(float32((1 + count) * width)))


def position_projections(paths: Paths) -> tuple[str, str]:
    """The Linears of DeBERTa's attention for position keys and queries, unless it shares them."""
    return ("pos_proj", "pos_q_proj") if paths.interleaved else ("pos_key_proj", "pos_query_proj")


def _disentangled(parts: Any) -> ForLayer:
    config, first_version = parts.config, parts.family.paths.interleaved
    terms = config.pos_att_type or []
    scale = deberta_scale(terms, config.hidden_size // config.num_attention_heads, first_version)
    if not getattr(config, "relative_attention", False):
        return lambda path, modules: Relative(scale, _deberta_buckets(0, 1))
    farthest = getattr(config, "max_relative_positions", -1)
    farthest = farthest if farthest > 0 else config.max_position_embeddings
    logarithmic = 0 if first_version else getattr(config, "position_buckets", 0)
    table, buckets = parts.table("encoder.rel_embeddings"), _deberta_buckets(logarithmic, farthest)
    if len(table) != 2 * (logarithmic if logarithmic > 0 else farthest):
        raise UnfusableError("its rel_embeddings do not have a row for each bucket")
    norms = [name.strip() for name in getattr(config, "norm_rel_ebd", "").lower().split("|")]
    norm = parts.norm("encoder.LayerNorm") if "layer_norm" in norms and not first_version else None
    shared = not first_version and getattr(config, "share_att_key", False)
    names = position_projections(parts.family.paths)

    def for_layer(path: str, modules: Mapping[str, Module]) -> Relative:
        def projected(term: str, name: str, own: Module) -> Projection | None:
            if term not in terms:
                return None
            if shared:
                return Projection(table, norm, Dense(own.weight, own.bias))
            return Projection(table, norm, Dense(*parts.linear(f"{path}.attention.self.{name}")))

        keys = projected("c2p", names[0], modules["key"])
        return Relative(scale, buckets, None, keys, projected("p2c", names[1], modules["query"]))

    return for_layer
