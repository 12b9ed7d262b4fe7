"""MPNet's and DeBERTa's tables of relative positions, from what their encoders give a layer.

The tables stay in autograd's graph, which takes their gradients on to the weights behind them.
"""

from collections.abc import Mapping
from typing import Any, NamedTuple

import torch
from torch import Tensor, nn

from imkern.on_transformers.layout import holds, once_for_each_tensor
from imkern.runtime.contract import Relative
from imkern.runtime.folders import positions
from imkern.runtime.folders.families import Paths, UnfusableError

_deberta_scale = torch.compiler.assume_constant_result(positions.deberta_scale)


def read_relative(
    layer: nn.Module, paths: Paths, heads: int, x: Tensor, given: Mapping[str, Any]
) -> Relative | None:
    """x is the layer's padded input, and `given` has its other arguments by name."""
    _, length, hidden = x.shape
    if paths.positions in ("bias", "disentangled") and given.get("output_attentions"):
        raise UnfusableError("it was asked for its attention's probabilities")
    if paths.positions == "disentangled":
        return _disentangled(layer.get_submodule("attention.self"), paths, length, given)
    if paths.positions != "bias" or (bias := given.get("position_bias")) is None:
        return None
    if bias.dim() != 4 or bias.shape[1:] != (heads, length, length):
        raise UnfusableError("its position_bias is not [batch, heads, length, length]")
    buckets, by_distance, nearest = _mpnet_table(bias)
    return Relative((hidden // heads) ** -0.5, buckets, by_distance.T[nearest])


def _by_distance(square: Tensor) -> Tensor:
    """From [..., queries, keys], an entry for each distance from 1 - length to length - 1."""
    return torch.cat([square[..., 0, 1:].flip(-1), square[..., 0]], dim=-1)


def _of_pairs(buckets: Tensor, length: int) -> Tensor:
    """[queries, keys]: the bucket in which the kernels put each pair."""
    places, radius = torch.arange(length, device=buckets.device), len(buckets) // 2
    return buckets[(places[:, None] - places).clamp(-radius, radius) + radius]


@once_for_each_tensor
def _mpnet_table(bias: Tensor) -> tuple[Tensor, Tensor, Tensor]:
    """The buckets, the bias by distance, and where in that each bucket's shortest distance is."""
    from transformers.models.mpnet.modeling_mpnet import MPNetEncoder

    radius, length = positions.MPNET_RADIUS, bias.shape[-1]
    distances = torch.arange(-radius, radius + 1, device=bias.device)
    buckets = MPNetEncoder.relative_position_bucket(-distances)
    outside = buckets != torch.arange(positions.MPNET_BUCKETS, device=bias.device)[:, None]
    shortest = distances[(distances.abs() + 2 * radius * outside).argmin(1)]
    by_distance, nearest = (
        _by_distance(bias[0]),
        shortest.clamp(1 - length, length - 1) + length - 1,
    )
    rebuilt = by_distance.detach()[:, nearest[_of_pairs(buckets, length)]]
    problem = "its position_bias is not one of MPNet's buckets for each distance"
    if not holds((bias == rebuilt).all(), problem):
        raise UnfusableError(problem)
    return buckets, by_distance, nearest


class _Buckets(NamedTuple):
    by_distance: Tensor
    rows: slice  # of the table, which they count from


@once_for_each_tensor
def _deberta_buckets(relative_pos: Tensor, span: int, farthest: int) -> _Buckets:
    """A short batch reaches few of the 2 `span` buckets, and the CPU leaves out the others.

    Other sizes would make a GPU's kernels, or a traced program, compile again.
    """
    length, device = relative_pos.shape[-1], relative_pos.device
    of_keys, of_queries = (
        (span + own).clamp(0, 2 * span - 1) for own in (relative_pos, -relative_pos.mT)
    )
    buckets = _by_distance(of_keys.flatten(0, -3)[0]).long()
    fixed = device.type != "cpu" or torch.compiler.is_compiling() or torch.jit.is_tracing()
    if fixed:
        radius = 2 * max(span, farthest)  # beyond which the bucket no longer changes
        distances = torch.arange(-radius, radius + 1, device=device)
        buckets = buckets[distances.clamp(1 - length, length - 1) + length - 1]
    rebuilt = _of_pairs(buckets, length)
    problem = "its relative_pos depends on more than the distance between two tokens"
    if not holds(((of_keys == rebuilt) & (of_queries == rebuilt)).all(), problem):
        raise UnfusableError(problem)
    first, last = (0, 2 * span - 1) if fixed else map(int, buckets.aminmax())
    return _Buckets(buckets - first, slice(first, last + 1))


def _disentangled(attention: Any, paths: Paths, length: int, given: Mapping[str, Any]) -> Relative:
    if given.get("query_states") is not None:
        raise UnfusableError("it was given query_states of their own")
    terms = tuple(attention.pos_att_type)
    scale = _deberta_scale(terms, attention.attention_head_size, paths.interleaved)
    if not attention.relative_attention:
        device = next(attention.parameters()).device
        return Relative(scale, torch.zeros(1, dtype=torch.int64, device=device))
    relative_pos, table = given.get("relative_pos"), given.get("rel_embeddings")
    farthest = attention.max_relative_positions
    span = getattr(attention, "pos_ebd_size", farthest)
    if (
        relative_pos is None
        or relative_pos.dim() < 3
        or relative_pos.shape[-2:] != (length, length)
    ):
        raise UnfusableError("its relative_pos is not [1, length, length]")
    if table is None or len(table) < 2 * span:
        raise UnfusableError("its rel_embeddings do not have a row for each bucket")
    buckets, rows = _deberta_buckets(relative_pos, span, farthest)
    vectors = attention.pos_dropout(table[rows])
    shared = getattr(attention, "share_att_key", False)
    names = ("key_proj", "query_proj") if shared else positions.position_projections(paths)
    keys, queries = (
        getattr(attention, name)(vectors).T.contiguous() if term in terms else None
        for term, name in zip(("c2p", "p2c"), names, strict=True)
    )
    return Relative(scale, buckets, None, keys, queries)
