"""context = (m p) v, with p = softmax(s), s = q kᵀ / √WIDTH and m the dropout mask.

QKV is [tokens, 3 HEADS WIDTH], a context [tokens, HEADS WIDTH], and a statistic [tokens, HEADS].
A program owns OWN tokens of one head of one sequence, and streams over that sequence STREAM
tokens at a time, so no length x length matrix is stored. No two programs write the same element:
the VJP has one kernel that owns queries, and one that owns keys.
"""

import triton
import triton.language as tl

from imkern.kernels.triton.device import dot, dropout_mask, load, store, widen

_jit = triton.jit(do_not_specialize=["tiles", "site", "threshold"])


@triton.jit
def _locate(Offsets, tiles, OWN: tl.constexpr):
    """The sequence's first row and length, and where in it this program's tile starts."""
    sequence = tl.program_id(0) // tiles
    start = tl.load(Offsets + sequence)
    length = (tl.load(Offsets + sequence + 1) - start).to(tl.int32)
    return start, length, (tl.program_id(0) % tiles).to(tl.int32) * OWN


@triton.jit
def _cells(start, length, tokens, PART: tl.constexpr, PARTS: tl.constexpr, SHAPE: tl.constexpr):
    """Offsets and mask of these tokens' vectors, in one part of a row that has PARTS."""
    HEADS: tl.constexpr = SHAPE[0]
    WIDTH: tl.constexpr = SHAPE[1]
    columns = tl.arange(0, SHAPE[2])[None, :]
    head = (PART * HEADS + tl.program_id(1)) * WIDTH
    at = (start + tokens[:, None]) * (PARTS * HEADS * WIDTH) + head + columns
    return at, (tokens < length)[:, None] & (columns < WIDTH)


@triton.jit
def _read(P, start, length, tokens, PART: tl.constexpr, PARTS: tl.constexpr, SHAPE: tl.constexpr):
    at, inside = _cells(start, length, tokens, PART, PARTS, SHAPE)
    return tl.load(P + at, mask=inside, other=0.0)


@triton.jit
def _write(
    P, value, start, length, tokens, PART: tl.constexpr, PARTS: tl.constexpr, SHAPE: tl.constexpr
):
    at, inside = _cells(start, length, tokens, PART, PARTS, SHAPE)
    store(P, at, inside, value)


@triton.jit
def _statistic(start, tokens, SHAPE: tl.constexpr):
    return (start + tokens) * SHAPE[0] + tl.program_id(1)


@triton.jit
def _outer(a, b, PRECISION: tl.constexpr):
    return dot(a, tl.trans(b), PRECISION)


@triton.jit
def _outer_tangent(a, b, ta, tb, PRECISION: tl.constexpr):
    return _outer(ta, b, PRECISION) + _outer(a, tb, PRECISION)


@_jit
def forward(
    QKV, Context, Lse, Offsets, tiles, Seed, site, threshold, boost: tl.float64,
    SHAPE: tl.constexpr, SCALE: tl.constexpr, OWN: tl.constexpr, STREAM: tl.constexpr,
    PRECISION: tl.constexpr,
):  # fmt: skip
    """The context and the log of softmax's denominator, by a running maximum."""
    start, length, first = _locate(Offsets, tiles, OWN)
    if first >= length:
        return
    queries, site = first + tl.arange(0, OWN), site + tl.program_id(1)
    q = _read(QKV, start, length, queries, 0, 3, SHAPE)
    top = tl.full((OWN,), float("-inf"), Lse.dtype.element_ty)
    total = tl.zeros((OWN,), top.dtype)
    context = tl.zeros((OWN, SHAPE[2]), top.dtype)
    for streamed in range(0, length, STREAM):
        keys = streamed + tl.arange(0, STREAM)
        s = _outer(q, _read(QKV, start, length, keys, 1, 3, SHAPE), PRECISION) * SCALE
        s = tl.where((keys < length)[None, :], s, float("-inf"))
        new_top = tl.maximum(top, tl.max(s, 1))
        p, shrink = tl.exp(s - new_top[:, None]), tl.exp(top - new_top)
        top, total = new_top, total * shrink + tl.sum(p, 1)
        p *= dropout_mask(Seed, site, threshold, boost, start + queries[:, None], keys[None, :], p)
        v = _read(QKV, start, length, keys, 2, 3, SHAPE)
        context = context * shrink[:, None] + dot(p, v, PRECISION)
    _write(Context, context / total[:, None], start, length, queries, 0, 1, SHAPE)
    store(Lse, _statistic(start, queries, SHAPE), queries < length, top + tl.log(total))


@triton.jit
def _probabilities(a, b, lse, real, SCALE: tl.constexpr, PRECISION: tl.constexpr):
    return tl.exp(tl.where(real, _outer(a, b, PRECISION) * SCALE - lse, float("-inf")))


@_jit
def jvp(
    QKV, Lse, TQKV, TContext, TLse, Offsets, tiles, Seed, site, threshold, boost: tl.float64,
    SHAPE: tl.constexpr, SCALE: tl.constexpr, OWN: tl.constexpr, STREAM: tl.constexpr,
    PRECISION: tl.constexpr,
):  # fmt: skip
    """tlse = Σ p ts, and tcontext = (m p (ts - tlse)) v + (m p) tv.

    tlse takes a sweep of its own. Subtracting tlse context at the end would save that sweep, but
    cancels badly in 16 bits when one key dominates.
    """
    start, length, first = _locate(Offsets, tiles, OWN)
    if first >= length:
        return
    queries, site = first + tl.arange(0, OWN), site + tl.program_id(1)
    statistic = _statistic(start, queries, SHAPE)
    lse = load(Lse, statistic, queries < length)[:, None]
    q = _read(QKV, start, length, queries, 0, 3, SHAPE)
    tq = _read(TQKV, start, length, queries, 0, 3, SHAPE)
    tlse = tl.zeros((OWN,), lse.dtype)
    tcontext = tl.zeros((OWN, SHAPE[2]), lse.dtype)
    for sweep in tl.static_range(2):
        for streamed in range(0, length, STREAM):
            keys = streamed + tl.arange(0, STREAM)
            k = _read(QKV, start, length, keys, 1, 3, SHAPE)
            tk = _read(TQKV, start, length, keys, 1, 3, SHAPE)
            p = _probabilities(q, k, lse, (keys < length)[None, :], SCALE, PRECISION)
            ts = _outer_tangent(q, k, tq, tk, PRECISION) * SCALE
            if sweep == 0:
                tlse += tl.sum(p * ts, 1)
            else:
                rows = start + queries[:, None]
                p *= dropout_mask(Seed, site, threshold, boost, rows, keys[None, :], p)
                v = _read(QKV, start, length, keys, 2, 3, SHAPE)
                tcontext += dot(p * (ts - tlse[:, None]), v, PRECISION)
                tcontext += dot(p, _read(TQKV, start, length, keys, 2, 3, SHAPE), PRECISION)
    _write(TContext, tcontext, start, length, queries, 0, 1, SHAPE)
    store(TLse, statistic, queries < length, tlse)


@_jit
def vjp_queries(
    QKV, Context, Lse, DContext, Mean, TQKV, TContext, TLse, TDContext, TMean, Out,
    Offsets, tiles, Seed, site, threshold, boost: tl.float64,
    SHAPE: tl.constexpr, SCALE: tl.constexpr, OWN: tl.constexpr, STREAM: tl.constexpr,
    PRECISION: tl.constexpr,
):  # fmt: skip
    """dq = ds k / √WIDTH or, given tangents, its tangent. ds = p (dp - mean), dp = m (do vᵀ).

    mean = Σ p dp = ⟨do, context⟩. It and its tangent are left for `vjp_keys`.
    """
    start, length, first = _locate(Offsets, tiles, OWN)
    if first >= length:
        return
    queries, site = first + tl.arange(0, OWN), site + tl.program_id(1)
    statistic, real = _statistic(start, queries, SHAPE), queries < length
    lse = load(Lse, statistic, real)[:, None]
    q = _read(QKV, start, length, queries, 0, 3, SHAPE)
    do = _read(DContext, start, length, queries, 0, 1, SHAPE)
    context = widen(_read(Context, start, length, queries, 0, 1, SHAPE))
    mean = tl.sum(widen(do) * context, 1)
    store(Mean, statistic, real, mean)
    if TQKV is not None:
        tlse = load(TLse, statistic, real)[:, None]
        tq = _read(TQKV, start, length, queries, 0, 3, SHAPE)
        tdo = _read(TDContext, start, length, queries, 0, 1, SHAPE)
        tcontext = widen(_read(TContext, start, length, queries, 0, 1, SHAPE))
        tmean = tl.sum(widen(tdo) * context + widen(do) * tcontext, 1)
        store(TMean, statistic, real, tmean)
    dq = tl.zeros((OWN, SHAPE[2]), lse.dtype)
    for streamed in range(0, length, STREAM):
        keys = streamed + tl.arange(0, STREAM)
        k = _read(QKV, start, length, keys, 1, 3, SHAPE)
        v = _read(QKV, start, length, keys, 2, 3, SHAPE)
        p = _probabilities(q, k, lse, (keys < length)[None, :], SCALE, PRECISION)
        m = dropout_mask(Seed, site, threshold, boost, start + queries[:, None], keys[None, :], p)
        ds = p * (m * _outer(do, v, PRECISION) - mean[:, None])
        if TQKV is None:
            dq += dot(ds, k, PRECISION)
        else:
            tk = _read(TQKV, start, length, keys, 1, 3, SHAPE)
            tv = _read(TQKV, start, length, keys, 2, 3, SHAPE)
            tlog_p = _outer_tangent(q, k, tq, tk, PRECISION) * SCALE - tlse
            tdp = m * _outer_tangent(do, v, tdo, tv, PRECISION)
            dq += dot(tlog_p * ds + p * (tdp - tmean[:, None]), k, PRECISION)
            dq += dot(ds, tk, PRECISION)
    _write(Out, dq * SCALE, start, length, queries, 0, 3, SHAPE)


@_jit
def vjp_keys(
    QKV, Lse, DContext, Mean, TQKV, TLse, TDContext, TMean, Out,
    Offsets, tiles, Seed, site, threshold, boost: tl.float64,
    SHAPE: tl.constexpr, SCALE: tl.constexpr, OWN: tl.constexpr, STREAM: tl.constexpr,
    PRECISION: tl.constexpr,
):  # fmt: skip
    """dk = dsᵀ q / √WIDTH and dv = (m p)ᵀ do or, given tangents, theirs. Tiles are [keys, queries]."""
    start, length, first = _locate(Offsets, tiles, OWN)
    if first >= length:
        return
    keys, site = first + tl.arange(0, OWN), site + tl.program_id(1)
    k = _read(QKV, start, length, keys, 1, 3, SHAPE)
    v = _read(QKV, start, length, keys, 2, 3, SHAPE)
    if TQKV is not None:
        tk = _read(TQKV, start, length, keys, 1, 3, SHAPE)
        tv = _read(TQKV, start, length, keys, 2, 3, SHAPE)
    dk = tl.zeros((OWN, SHAPE[2]), Lse.dtype.element_ty)
    dv = tl.zeros((OWN, SHAPE[2]), dk.dtype)
    for streamed in range(0, length, STREAM):
        queries = streamed + tl.arange(0, STREAM)
        statistic, real = _statistic(start, queries, SHAPE)[None, :], (queries < length)[None, :]
        q = _read(QKV, start, length, queries, 0, 3, SHAPE)
        do = _read(DContext, start, length, queries, 0, 1, SHAPE)
        pairs = real & (keys < length)[:, None]
        p = _probabilities(k, q, load(Lse, statistic, real), pairs, SCALE, PRECISION)
        m = dropout_mask(Seed, site, threshold, boost, start + queries[None, :], keys[:, None], p)
        ds = p * (m * _outer(v, do, PRECISION) - load(Mean, statistic, real))
        if TQKV is None:
            dk += dot(ds, q, PRECISION)
            dv += dot(m * p, do, PRECISION)
        else:
            tq = _read(TQKV, start, length, queries, 0, 3, SHAPE)
            tdo = _read(TDContext, start, length, queries, 0, 1, SHAPE)
            tlog_p = _outer_tangent(k, q, tk, tq, PRECISION) * SCALE - load(TLse, statistic, real)
            tdp = m * _outer_tangent(v, do, tv, tdo, PRECISION)
            dk += dot(tlog_p * ds + p * (tdp - load(TMean, statistic, real)), q, PRECISION)
            dk += dot(ds, tq, PRECISION)
            dv += dot(m * p * tlog_p, do, PRECISION)
            dv += dot(m * p, tdo, PRECISION)
    _write(Out, dk * SCALE, start, length, keys, 1, 3, SHAPE)
    _write(Out, dv, start, length, keys, 2, 3, SHAPE)
