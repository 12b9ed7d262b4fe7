"""context = (m p) v, with p = softmax(s), s = q kᵀ / √width and m the dropout mask.

QKV is [tokens, 3 heads width], a context [tokens, heads width], and a statistic [tokens, heads].
A program owns OWN tokens of one head of one sequence, and streams over that sequence STREAM
tokens at a time, so no length x length matrix is stored. No two programs write the same element:
in the VJP, some own queries and the others keys. With Places, attention is local,
and a program streams over the tiles within `radius` of its own only. With Buckets, scores depend
on distances, and the VJP may have to store ds: see `relative_attention`.

SHAPE is (heads, width, width rounded up to a power of two, columns at a time in `_outer`).
"""

import triton
import triton.language as tl

from imkern.on_torch.kernels.triton.attention_tiles import locate
from imkern.on_torch.kernels.triton.device import (
    Pointer,
    Value,
    divide,
    dot,
    dropout_mask,
    exp,
    load,
    narrow,
    number,
    store,
    take_turn,
)
from imkern.on_torch.kernels.triton.relative_attention import keep_cotangents, scores

# Which vectors of a row: a third of QKV, or all of a context.
Q, K, V, ALL = map(tl.constexpr, range(4))

# A finite start for the running maximum, since a query may see no key of its first tiles.
_LOWEST = tl.constexpr(-3e38)

_jit = triton.jit(do_not_specialize=["count", "pieces", "each", "radius", "site", "threshold"])


@triton.jit
def _reach(
    Places: Pointer, radius: Value, length: Value, first: Value, OWN: tl.constexpr
) -> tuple[Value, ...]:
    """The tokens to stream over. Holes only bring tokens nearer in rows than in places."""
    if Places is None:
        return 0, length
    else:
        return tl.maximum(first - radius, 0), tl.minimum(first + OWN + radius, length)


@triton.jit
def _seen(
    s: Value, Places: Pointer, radius: Value, start: Value, length: Value, queries: Value,
    keys: Value,
) -> Value:  # fmt: skip
    """s, and -inf where a query does not see a key. The two are broadcast to its shape."""
    seen = keys < length
    if Places is not None:
        query_places = tl.load(Places + start + queries, mask=queries < length, other=0)
        key_places = tl.load(Places + start + keys, mask=seen, other=0)
        seen &= tl.abs(query_places.to(tl.int32) - key_places.to(tl.int32)) <= radius
    return tl.where(seen, s, float("-inf"))


@triton.jit
def _cells(
    P: Pointer, PART: tl.constexpr, start: Value, length: Value, tokens: Value, columns: Value,
    SHAPE: tl.constexpr,
) -> tuple[Value, ...]:  # fmt: skip
    """Pointers and their mask. Offsets within a sequence are 32-bit, which saves registers."""
    HIDDEN: tl.constexpr = SHAPE[0] * SHAPE[1]
    STRIDE: tl.constexpr = HIDDEN if PART == ALL else 3 * HIDDEN
    P += start * STRIDE + PART % ALL * HIDDEN + tl.program_id(1) * SHAPE[1]
    inside = (tokens < length)[:, None] & (columns < SHAPE[1])[None, :]
    return P + (tokens[:, None] * STRIDE + columns[None, :]), inside


@triton.jit
def _read_columns(
    P: Pointer, PART: tl.constexpr, start: Value, length: Value, tokens: Value, columns: Value,
    SHAPE: tl.constexpr,
) -> Value:  # fmt: skip
    cells, inside = _cells(P, PART, start, length, tokens, columns, SHAPE)
    return tl.load(cells, mask=inside, other=0.0)


@triton.jit
def _read(
    P: Pointer, PART: tl.constexpr, start: Value, length: Value, tokens: Value, SHAPE: tl.constexpr
) -> Value:
    return _read_columns(P, PART, start, length, tokens, tl.arange(0, SHAPE[2]), SHAPE)


@triton.jit
def _write(
    P: Pointer, PART: tl.constexpr, start: Value, length: Value, tokens: Value, SHAPE: tl.constexpr,
    value: Value,
) -> None:  # fmt: skip
    cells, inside = _cells(P, PART, start, length, tokens, tl.arange(0, SHAPE[2]), SHAPE)
    tl.store(cells, narrow(value, P.dtype.element_ty), mask=inside)


@triton.jit
def _zeros(ROWS: tl.constexpr, COLUMNS: tl.constexpr, dtype: tl.constexpr) -> Value:
    """Triton 3.6 takes an element of SHAPE as an argument, but not inside a tuple."""
    return tl.zeros((ROWS, COLUMNS), dtype)


@triton.jit
def _statistic(start: Value, tokens: Value, SHAPE: tl.constexpr) -> Value:
    return (start + tokens) * SHAPE[0] + tl.program_id(1)


@triton.jit
def _outer(
    A: Pointer, TA: Pointer, A_PART: tl.constexpr, own: Value, B: Pointer, TB: Pointer,
    B_PART: tl.constexpr, streamed: Value, start: Value, length: Value, SHAPE: tl.constexpr,
    PRECISION: tl.constexpr,
) -> tuple[Value, ...]:  # fmt: skip
    """a bᵀ for the owned and the streamed tokens, and its tangent unless TA is None.

    Without tensor cores a thread holds whole rows of both operands, and would spill, so fp32 goes
    a few columns at a time. In 16 bits the loop runs once, and the loads of `a` are hoisted.
    """
    STATE: tl.constexpr = tl.float64 if A.dtype.element_ty == tl.float64 else tl.float32
    product = tl.zeros((own.shape[0], streamed.shape[0]), STATE)
    tangent = product
    for first in range(0, SHAPE[1], SHAPE[3]):
        columns = first + tl.arange(0, SHAPE[3])
        a = _read_columns(A, A_PART, start, length, own, columns, SHAPE)
        b = tl.trans(_read_columns(B, B_PART, start, length, streamed, columns, SHAPE))
        product += dot(a, b, PRECISION)
        if TA is not None:
            ta = _read_columns(TA, A_PART, start, length, own, columns, SHAPE)
            tb = tl.trans(_read_columns(TB, B_PART, start, length, streamed, columns, SHAPE))
            tangent += dot(ta, b, PRECISION)
            tangent += dot(a, tb, PRECISION)
    return product, tangent


@_jit
def forward(
    QKV: Pointer, Context: Pointer, Lse: Pointer, Buckets: Pointer, RelativePlaces: Pointer,
    Bias: Pointer, OfQueries: Pointer, OfKeys: Pointer, TOfQueries: Pointer, TOfKeys: Pointer,
    count: tl.int64, Tiles: Pointer, each: tl.int32, Places: Pointer, radius: tl.int32,
    Seed: Pointer, site: tl.int32, threshold: tl.int32, boost: tl.float64, SHAPE: tl.constexpr,
    SCALE: tl.constexpr, BUCKETS: tl.constexpr, OWN: tl.constexpr, STREAM: tl.constexpr,
    PRECISION: tl.constexpr,
) -> None:  # fmt: skip
    """The context and, unless Lse is None, softmax's log denominator, by a running maximum."""
    start, length, first = locate(Tiles, each, OWN)
    if first >= length:
        return
    begin, end = _reach(Places, radius, length, first, OWN)
    queries, site = first + tl.arange(0, OWN), site + tl.program_id(1)
    top = tl.full((OWN,), _LOWEST, tl.float64 if QKV.dtype.element_ty == tl.float64 else tl.float32)
    total = tl.zeros((OWN,), top.dtype)
    context = _zeros(OWN, SHAPE[2], top.dtype)
    for streamed in range(begin, end, STREAM):
        keys = streamed + tl.arange(0, STREAM)
        s, ts = _outer(QKV, None, Q, queries, QKV, None, K, keys, start, length, SHAPE, PRECISION)
        s, ts = scores(
            s, ts, Buckets, RelativePlaces, Bias, OfQueries, OfKeys, TOfQueries, TOfKeys, count,
            start, length, queries[:, None], keys[None, :], SHAPE[0], SCALE, BUCKETS,
        )  # fmt: skip
        s = _seen(s, Places, radius, start, length, queries[:, None], keys[None, :])
        new_top = tl.maximum(top, tl.max(s, 1))
        p, shrink = exp(s - new_top[:, None], QKV), exp(top - new_top, QKV)
        top, total = new_top, total * shrink + tl.sum(p, 1)
        p *= dropout_mask(Seed, site, threshold, boost, start + queries[:, None], keys[None, :], p)
        v = _read(QKV, V, start, length, keys, SHAPE)
        context = context * shrink[:, None] + dot(p, v, PRECISION)
    total = tl.where(queries < length, total, 1.0)
    context *= divide(number(1.0, total), total)[:, None]
    _write(Context, ALL, start, length, queries, SHAPE, context)
    if Lse is not None:
        store(Lse, _statistic(start, queries, SHAPE), queries < length, top + tl.log(total))


@_jit
def jvp(
    QKV: Pointer, Lse: Pointer, TQKV: Pointer, TContext: Pointer, TLse: Pointer, Buckets: Pointer,
    RelativePlaces: Pointer, Bias: Pointer, OfQueries: Pointer, OfKeys: Pointer,
    TOfQueries: Pointer, TOfKeys: Pointer, count: tl.int64, Tiles: Pointer, each: tl.int32,
    Places: Pointer, radius: tl.int32, Seed: Pointer, site: tl.int32, threshold: tl.int32,
    boost: tl.float64, SHAPE: tl.constexpr, SCALE: tl.constexpr, BUCKETS: tl.constexpr,
    OWN: tl.constexpr, STREAM: tl.constexpr, PRECISION: tl.constexpr,
) -> None:  # fmt: skip
    """tlse = Σ p ts, and tcontext = (m p (ts - tlse)) v + (m p) tv.

    tlse takes a sweep of its own. Subtracting tlse context at the end would save that sweep, but
    cancels badly in 16 bits when one key dominates.
    """
    start, length, first = locate(Tiles, each, OWN)
    if first >= length:
        return
    begin, end = _reach(Places, radius, length, first, OWN)
    queries, site = first + tl.arange(0, OWN), site + tl.program_id(1)
    statistic = _statistic(start, queries, SHAPE)
    lse = load(Lse, statistic, queries < length)[:, None]
    tlse = tl.zeros((OWN,), lse.dtype)
    tcontext = _zeros(OWN, SHAPE[2], lse.dtype)
    for sweep in tl.static_range(2):
        for streamed in range(begin, end, STREAM):
            keys = streamed + tl.arange(0, STREAM)
            s, ts = _outer(
                QKV, TQKV, Q, queries, QKV, TQKV, K, keys, start, length, SHAPE, PRECISION
            )
            s, ts = scores(
                s, ts, Buckets, RelativePlaces, Bias, OfQueries, OfKeys, TOfQueries, TOfKeys,
                count, start, length, queries[:, None], keys[None, :], SHAPE[0], SCALE, BUCKETS,
            )  # fmt: skip
            s -= lse
            p = exp(_seen(s, Places, radius, start, length, queries[:, None], keys[None, :]), QKV)
            if sweep == 0:
                tlse += tl.sum(p * ts, 1)
            else:
                rows = start + queries[:, None]
                p *= dropout_mask(Seed, site, threshold, boost, rows, keys[None, :], p)
                tp = p * (ts - tlse[:, None])
                tcontext += dot(tp, _read(QKV, V, start, length, keys, SHAPE), PRECISION)
                tcontext += dot(p, _read(TQKV, V, start, length, keys, SHAPE), PRECISION)
    _write(TContext, ALL, start, length, queries, SHAPE, tcontext)
    store(TLse, statistic, queries < length, tlse)


@_jit
def vjp_means(
    Context: Pointer, DContext: Pointer, Mean: Pointer, TContext: Pointer, TDContext: Pointer,
    TMean: Pointer, count: tl.int64, WIDTH: tl.constexpr, ROWS: tl.constexpr, BLOCK: tl.constexpr,
) -> None:  # fmt: skip
    """mean = Σ p m dp = ⟨dcontext, context⟩ for `count` heads of tokens, and its tangent.

    `vjp` must not compute it in its loop. Triton gives a streamed tile one buffer too few if both
    registers and tensor cores read it, and on sm_90 the next load then races with a product.
    """
    take_turn()
    rows, columns = tl.program_id(0).to(tl.int64) * ROWS + tl.arange(0, ROWS), tl.arange(0, BLOCK)
    at, real = rows[:, None] * WIDTH + columns[None, :], rows < count
    inside = real[:, None] & (columns < WIDTH)[None, :]
    context, dcontext = load(Context, at, inside), load(DContext, at, inside)
    store(Mean, rows, real, tl.sum(dcontext * context, 1))
    if TMean is not None:
        terms = load(TDContext, at, inside) * context + dcontext * load(TContext, at, inside)
        store(TMean, rows, real, tl.sum(terms, 1))


@triton.jit
def _vjp_queries(
    QKV: Pointer, Lse: Pointer, DContext: Pointer, Mean: Pointer, TQKV: Pointer, TLse: Pointer,
    TDContext: Pointer, TMean: Pointer, Out: Pointer, DS: Pointer, pieces: Value,
    Buckets: Pointer, RelativePlaces: Pointer, Bias: Pointer, OfQueries: Pointer, OfKeys: Pointer,
    TOfQueries: Pointer, TOfKeys: Pointer, count: Value, start: Value, length: Value, first: Value,
    Places: Pointer, radius: Value, Seed: Pointer, site: Value, threshold: Value, boost: Value,
    SHAPE: tl.constexpr, SCALE: tl.constexpr, BUCKETS: tl.constexpr, OWN: tl.constexpr,
    STREAM: tl.constexpr, PRECISION: tl.constexpr,
) -> None:  # fmt: skip
    """dq = ds k / √width, where ds = p (m dp - mean) and dp = dcontext vᵀ."""
    begin, end = _reach(Places, radius, length, first, OWN)
    queries = first + tl.arange(0, OWN)
    statistic, real = _statistic(start, queries, SHAPE)[:, None], (queries < length)[:, None]
    lse, mean = load(Lse, statistic, real), load(Mean, statistic, real)
    if TQKV is not None:
        tlse, tmean = load(TLse, statistic, real), load(TMean, statistic, real)
    dq = _zeros(OWN, SHAPE[2], lse.dtype)
    for streamed in range(begin, end, STREAM):
        keys = streamed + tl.arange(0, STREAM)
        s, ts = _outer(QKV, TQKV, Q, queries, QKV, TQKV, K, keys, start, length, SHAPE, PRECISION)
        dp, tdp = _outer(
            DContext, TDContext, ALL, queries, QKV, TQKV, V, keys, start, length, SHAPE, PRECISION
        )
        s, ts = scores(
            s, ts, Buckets, RelativePlaces, Bias, OfQueries, OfKeys, TOfQueries, TOfKeys, count,
            start, length, queries[:, None], keys[None, :], SHAPE[0], SCALE, BUCKETS,
        )  # fmt: skip
        s -= lse
        p = exp(_seen(s, Places, radius, start, length, queries[:, None], keys[None, :]), QKV)
        m = dropout_mask(Seed, site, threshold, boost, start + queries[:, None], keys[None, :], p)
        ds = p * (m * dp - mean)
        keep_cotangents(DS, ds, start, length, queries, keys, pieces, SHAPE[0])
        if TQKV is not None:
            dq += dot(ds, _read(TQKV, K, start, length, keys, SHAPE), PRECISION)
            ds = (ts - tlse) * ds + p * (m * tdp - tmean)  # now its tangent
            keep_cotangents(DS, ds, count + start, length, queries, keys, pieces, SHAPE[0])
        dq += dot(ds, _read(QKV, K, start, length, keys, SHAPE), PRECISION)
    _write(Out, Q, start, length, queries, SHAPE, dq * SCALE)


@triton.jit
def _vjp_keys(
    QKV: Pointer, Lse: Pointer, DContext: Pointer, Mean: Pointer, TQKV: Pointer, TLse: Pointer,
    TDContext: Pointer, TMean: Pointer, Out: Pointer, DS: Pointer, pieces: Value,
    Buckets: Pointer, RelativePlaces: Pointer, Bias: Pointer, OfQueries: Pointer, OfKeys: Pointer,
    TOfQueries: Pointer, TOfKeys: Pointer, count: Value, start: Value, length: Value, first: Value,
    Places: Pointer, radius: Value, Seed: Pointer, site: Value, threshold: Value, boost: Value,
    SHAPE: tl.constexpr, SCALE: tl.constexpr, BUCKETS: tl.constexpr, OWN: tl.constexpr,
    STREAM: tl.constexpr, PRECISION: tl.constexpr,
) -> None:  # fmt: skip
    """dk = dsᵀ q / √width and dv = (m p)ᵀ dcontext.

    Tiles are [keys, queries] here, so nothing is transposed in registers. Without Mean, one tile
    holds the whole sequence, and so gives the means and dq too.
    """
    if Mean is None:  # these are constants, so that no loop is left for Triton to pipeline
        begin, end = 0, STREAM
    else:
        begin, end = _reach(Places, radius, length, first, OWN)
    keys = first + tl.arange(0, OWN)
    dk = _zeros(OWN, SHAPE[2], Lse.dtype.element_ty)
    dv = _zeros(OWN, SHAPE[2], dk.dtype)
    for streamed in range(begin, end, STREAM):
        queries = streamed + tl.arange(0, STREAM)
        statistic, real = _statistic(start, queries, SHAPE)[None, :], (queries < length)[None, :]
        s, ts = _outer(QKV, TQKV, K, keys, QKV, TQKV, Q, queries, start, length, SHAPE, PRECISION)
        dp, tdp = _outer(
            QKV, TQKV, V, keys, DContext, TDContext, ALL, queries, start, length, SHAPE, PRECISION
        )
        s, ts = scores(
            s, ts, Buckets, RelativePlaces, Bias, OfQueries, OfKeys, TOfQueries, TOfKeys, count,
            start, length, queries[None, :], keys[:, None], SHAPE[0], SCALE, BUCKETS,
        )  # fmt: skip
        # Past the end, q and dcontext are 0, so those queries add nothing.
        s -= load(Lse, statistic, real)
        p = exp(_seen(s, Places, radius, start, length, queries[None, :], keys[:, None]), QKV)
        m = dropout_mask(Seed, site, threshold, boost, start + queries[None, :], keys[:, None], p)
        mean = tl.sum(p * (m * dp), 0)[None, :] if Mean is None else load(Mean, statistic, real)
        ds = p * (m * dp - mean)
        keep_cotangents(DS, ds, start, length, keys, queries, pieces, SHAPE[0])
        if TQKV is not None:
            dk += dot(ds, _read(TQKV, Q, start, length, queries, SHAPE), PRECISION)
            dv += dot(m * p, _read(TDContext, ALL, start, length, queries, SHAPE), PRECISION)
            tlog_p = ts - load(TLse, statistic, real)
            ds = tlog_p * ds + p * (m * tdp - load(TMean, statistic, real))  # now their tangents
            p *= tlog_p
            keep_cotangents(DS, ds, count + start, length, keys, queries, pieces, SHAPE[0])
        dk += dot(ds, _read(QKV, Q, start, length, queries, SHAPE), PRECISION)
        dv += dot(m * p, _read(DContext, ALL, start, length, queries, SHAPE), PRECISION)
        if Mean is None:
            dq = dot(tl.trans(ds), _read(QKV, K, start, length, keys, SHAPE), PRECISION)
            _write(Out, Q, start, length, queries, SHAPE, dq * SCALE)
    _write(Out, K, start, length, keys, SHAPE, dk * SCALE)
    _write(Out, V, start, length, keys, SHAPE, dv)


@_jit
def vjp(
    QKV: Pointer, Lse: Pointer, DContext: Pointer, Mean: Pointer, TQKV: Pointer, TLse: Pointer,
    TDContext: Pointer, TMean: Pointer, Out: Pointer, DSByQueries: Pointer, DSByKeys: Pointer,
    pieces: tl.int32, Buckets: Pointer, RelativePlaces: Pointer, Bias: Pointer,
    OfQueries: Pointer, OfKeys: Pointer, TOfQueries: Pointer, TOfKeys: Pointer, count: tl.int64,
    Tiles: Pointer, each: tl.int32, Places: Pointer, radius: tl.int32, Seed: Pointer,
    site: tl.int32, threshold: tl.int32, boost: tl.float64, SHAPE: tl.constexpr,
    SCALE: tl.constexpr, BUCKETS: tl.constexpr, OWN: tl.constexpr, STREAM: tl.constexpr,
    PRECISION: tl.constexpr,
) -> None:  # fmt: skip
    """The VJP or, given tangents, its tangent. The grid's last axis has the longer half first.

    Without Mean, one program takes a whole sequence and head, in five products instead of seven.
    """
    start, length, first = locate(Tiles, each, OWN)
    if first >= length:
        return
    site += tl.program_id(1)
    if Mean is None or tl.program_id(2) == 0:
        _vjp_keys(
            QKV, Lse, DContext, Mean, TQKV, TLse, TDContext, TMean, Out, DSByKeys, pieces, Buckets,
            RelativePlaces, Bias, OfQueries, OfKeys, TOfQueries, TOfKeys, count, start, length,
            first, Places, radius, Seed, site, threshold, boost, SHAPE, SCALE, BUCKETS, OWN, STREAM,
            PRECISION,
        )  # fmt: skip
    else:
        _vjp_queries(
            QKV, Lse, DContext, Mean, TQKV, TLse, TDContext, TMean, Out, DSByQueries, pieces,
            Buckets, RelativePlaces, Bias, OfQueries, OfKeys, TOfQueries, TOfKeys, count, start,
            length, first, Places, radius, Seed, site, threshold, boost, SHAPE, SCALE, BUCKETS, OWN,
            STREAM, PRECISION,
        )  # fmt: skip
