"""What relative positions add to attention's scores and derivatives. See `contract.Relative`.

Before attention, each q and k is multiplied by its table's vector for every bucket. A score then
looks its two *terms* up. The VJP stores ds, and a second kernel sums each token's share of it by
bucket. Those sums are the terms' cotangents, from which products give dq, dk and the tables'.

BUCKETS is (radius, number of buckets).
"""

import torch
import triton
import triton.language as tl
from torch import Tensor

from imkern.on_torch.kernels.triton.device import (
    Pointer,
    Value,
    dot,
    store,
    take_turn,
    widen,
)
from imkern.on_torch.kernels.triton.launch import architecture, launch, next_power_of_2
from imkern.runtime.contract import Heads, Relative, TableGradients, state_dtype

_ALIGNMENT = tl.constexpr(16)  # of the stored rows of ds, so that their accesses are wide


@triton.jit
def _bucket(
    Buckets: Pointer, Places: Pointer, start: Value, length: Value, queries: Value, keys: Value,
    RADIUS: tl.constexpr,
) -> Value:  # fmt: skip
    """The bucket of the distance between queries and keys, which are broadcast together."""
    query_places = tl.load(Places + start + queries, mask=queries < length, other=0)
    key_places = tl.load(Places + start + keys, mask=keys < length, other=0)
    distance = query_places.to(tl.int32) - key_places.to(tl.int32)
    distance = tl.minimum(tl.maximum(distance, -RADIUS), RADIUS)
    return tl.load(Buckets + RADIUS + distance).to(tl.int32)


@triton.jit
def _plus_term(
    s: Value, Terms: Pointer, count: Value, start: Value, length: Value, tokens: Value,
    bucket: Value, COUNT: tl.constexpr,
) -> Value:  # fmt: skip
    """Terms is [heads, count, COUNT], or None. `tokens` is broadcast to the shape of `bucket`."""
    if Terms is not None:
        Terms += (tl.program_id(1) * count + start) * COUNT
        s += widen(tl.load(Terms + (tl.minimum(tokens, length - 1) * COUNT + bucket)))
    return s


@triton.jit
def scores(
    qk: Value, tqk: Value, Buckets: Pointer, Places: Pointer, Bias: Pointer, OfQueries: Pointer,
    OfKeys: Pointer, TOfQueries: Pointer, TOfKeys: Pointer, count: Value, start: Value,
    length: Value, queries: Value, keys: Value, HEADS: tl.constexpr, SCALE: tl.constexpr,
    BUCKETS: tl.constexpr,
) -> tuple[Value, ...]:  # fmt: skip
    """s and ts, from q·k and its tangent. Queries and keys are broadcast to their shape."""
    if Buckets is not None:
        bucket = _bucket(Buckets, Places, start, length, queries, keys, BUCKETS[0])
        qk = _plus_term(qk, OfQueries, count, start, length, queries, bucket, BUCKETS[1])
        qk = _plus_term(qk, OfKeys, count, start, length, keys, bucket, BUCKETS[1])
        tqk = _plus_term(tqk, TOfQueries, count, start, length, queries, bucket, BUCKETS[1])
        tqk = _plus_term(tqk, TOfKeys, count, start, length, keys, bucket, BUCKETS[1])
    s = qk * SCALE
    if Bias is not None:
        s += tl.load(Bias + bucket * HEADS + tl.program_id(1))
    if Buckets is not None:  # a query past the end has no lse to keep its p from overflowing
        s = tl.where(queries < length, s, 0.0)
    return s, tqk * SCALE


@triton.jit
def keep_cotangents(
    DS: Pointer, ds: Value, first_row: Value, length: Value, own: Value, streamed: Value,
    pieces: Value, HEADS: tl.constexpr,
) -> None:  # fmt: skip
    """Stores [own, streamed] in DS, which is [rows, HEADS, pieces * _ALIGNMENT] or None."""
    if DS is not None:
        stride = pieces * _ALIGNMENT
        rows = ((first_row + own) * HEADS + tl.program_id(1)) * stride
        inside = (own < length)[:, None] & (streamed < stride)[None, :]
        store(DS, rows[:, None] + streamed[None, :], inside, ds)


@triton.jit(do_not_specialize=["count", "pieces"])
def _sum_by_bucket(
    DS: Pointer, Sums: Pointer, Buckets: Pointer, Places: Pointer, Offsets: Pointer,
    Owner: Pointer, count: tl.int64, pieces: tl.int32, OF_QUERIES: tl.constexpr,
    HEADS: tl.constexpr, BUCKETS: tl.constexpr, PADDED_HEADS: tl.constexpr, OWN: tl.constexpr,
    STREAM: tl.constexpr,
) -> None:  # fmt: skip
    """sums[head, token, b] = Σ ds[token, head, other], over the others that lie in bucket b.

    All heads of a token have the same buckets. So this is a product with a matrix of zeros and
    ones, which needs no atomics. A program has one token, and OWN buckets.
    """
    take_turn()
    row, heads = tl.program_id(0).to(tl.int64), tl.arange(0, PADDED_HEADS)[None, :]
    own = tl.program_id(1) * OWN + tl.arange(0, OWN)[:, None]
    sequence = tl.load(Owner + row)
    start = tl.load(Offsets + sequence)
    length, token = (tl.load(Offsets + sequence + 1) - start).to(tl.int32), row - start
    DS += (row * HEADS + heads) * pieces * _ALIGNMENT
    stored = tl.cdiv(length, _ALIGNMENT) * _ALIGNMENT  # with zeros past the sequence's end
    sums = widen(tl.zeros((OWN, PADDED_HEADS), DS.dtype.element_ty))
    for streamed in range(0, length, STREAM):
        others = streamed + tl.arange(0, STREAM)
        if OF_QUERIES:
            bucket = _bucket(Buckets, Places, start, length, token, others, BUCKETS[0])
        else:
            bucket = _bucket(Buckets, Places, start, length, others, token, BUCKETS[0])
        inside = (others < stored)[:, None] & (heads < HEADS)
        ds = tl.load(DS + others[:, None], mask=inside, other=0.0)
        sums += dot(tl.where(own == bucket[None, :], 1.0, 0.0), ds, "ieee")
    inside = (own < BUCKETS[1]) & (heads < HEADS)
    store(Sums, (heads * count + row) * BUCKETS[1] + own, inside, sums)


def bucket_sizes(relative: Relative | None) -> tuple[int, int]:
    """BUCKETS."""
    if relative is None:
        return 0, 0
    vectors = [table.shape[1] for table in (relative.keys, relative.queries) if table is not None]
    biases = 0 if relative.bias is None else len(relative.bias)
    return len(relative.buckets) // 2, max([biases, *vectors])


def _by_head(qkv: Tensor, part: int, heads: Heads) -> Tensor:
    """A view of q or k as [heads, tokens, width]."""
    return torch.unflatten(qkv, 1, (3, heads.number, -1))[:, part].transpose(0, 1)


def _split(table: Tensor, heads: Heads) -> Tensor:
    """A view as [heads, width, buckets]."""
    return torch.unflatten(table, 0, (heads.number, -1))


def _terms(qkv: Tensor | None, part: int, table: Tensor | None, heads: Heads) -> Tensor | None:
    """[heads, tokens, buckets]: each head's q or k times the table's vector for every bucket."""
    if qkv is None or table is None:
        return None
    return torch.bmm(_by_head(qkv, part, heads), _split(table, heads).to(qkv.dtype))


def score_args(qkv: Tensor, tqkv: Tensor | None, heads: Heads) -> tuple[Tensor | None, ...]:
    """The arguments of `scores` from Buckets to TOfKeys."""
    if (relative := heads.relative) is None or not bucket_sizes(relative)[1]:
        return (None,) * 7
    tables = relative.keys, relative.queries
    terms = (_terms(x, part, tables[part], heads) for x in (qkv, tqkv) for part in (0, 1))
    return relative.buckets, relative.places, relative.bias, *terms


def row_pieces(heads: Heads) -> int:
    """How many times _ALIGNMENT a stored row of ds has."""
    return -(-heads.sequences.max_length // int(_ALIGNMENT.value))


def empty_cotangents(qkv: Tensor, heads: Heads, forms: int) -> list[Tensor | None]:
    """Room for ds by queries and by keys, where a table needs it. Its second form is its tangent.

    Each is [forms, tokens, heads, the longest sequence], and lasts for one VJP.
    """
    if (relative := heads.relative) is None:
        return [None, None]
    by_queries = relative.keys is not None or (relative.into or TableGradients()).bias is not None
    shape = forms, len(qkv), heads.number, row_pieces(heads) * _ALIGNMENT.value
    needed = by_queries, relative.queries is not None
    return [qkv.new_empty(shape) if wanted else None for wanted in needed]


def _term_cotangents(ds: Tensor, part: int, heads: Heads, relative: Relative) -> Tensor:
    """[heads, tokens, buckets], short of the scale. Beside biases, whose sums go on, as state."""
    sizes, sequences = bucket_sizes(relative), heads.sequences
    dtype = ds.dtype if relative.bias is None else state_dtype(ds.dtype)
    sums = ds.new_empty(heads.number, len(ds), sizes[1], dtype=dtype)
    tensor_cores = ds.itemsize == 2 and architecture(ds.device) >= 80
    most, stream = (128, 64) if tensor_cores else (32, 32)  # buckets and tokens
    own = min(max(next_power_of_2(sizes[1]), 16), most)  # tl.dot takes 16 at least
    launch(
        _sum_by_bucket,
        (len(ds), -(-sizes[1] // own)),
        *(ds, sums, relative.buckets, relative.places, sequences.offsets, sequences.owner),
        *(len(ds), row_pieces(heads)),
        OF_QUERIES=part == 0,
        HEADS=heads.number,
        BUCKETS=sizes,
        PADDED_HEADS=max(next_power_of_2(heads.number), 16),
        OWN=own,
        STREAM=stream,
        num_stages=1,
    )
    return sums


def add_cotangents(
    dqkv: Tensor, kept: list[Tensor | None], qkv: Tensor, tqkv: Tensor | None, heads: Heads
) -> None:
    """Adds the terms' share to dqkv, and the tables' cotangents to their gradients.

    `kept` is `empty_cotangents`, filled. With tqkv, all that is added is the tangent of that.
    """
    if (relative := heads.relative) is None:
        return
    into = relative.into or TableGradients()
    sides = zip(kept, (relative.keys, relative.queries), (into.keys, into.queries), strict=True)
    for part, (ds, table, gradient) in enumerate(sides):
        if ds is None:
            continue
        dterms = _term_cotangents(ds[-1], part, heads, relative)
        if part == 0 and into.bias is not None:
            into.bias.add_(dterms.sum(1).T, alpha=into.scale)
        if table is not None:
            vectors = _split(table, heads).to(qkv.dtype).mT
            _by_head(dqkv, part, heads).baddbmm_(dterms.to(qkv), vectors, alpha=relative.scale)
        if gradient is not None:
            pairs = [(qkv, dterms)]
            if tqkv is not None:
                pairs.append((tqkv, _term_cotangents(ds[0], part, heads, relative)))
            for x, cotangents in pairs:
                product = torch.bmm(_by_head(x, part, heads).mT, cotangents.to(x))
                _split(gradient, heads).add_(product, alpha=into.scale * relative.scale)
