"""Every operation of every back end, in its four forms, against autograd on the plain formula."""

from itertools import accumulate, pairwise

import pytest
import torch
from torch.func import jvp, vjp
from torch.nn import functional as nnf
from torch.utils._pytree import tree_map_only

from imkern import IMConfig
from imkern.on_torch.kernels.torch.dropout import mask as dropout_mask
from imkern.on_torch.reference.anderson import accelerate
from imkern.runtime import backends
from imkern.runtime.contract import (
    ACTIVATIONS,
    POOLINGS,
    Branches,
    Dropout,
    DualPrecision,
    Field,
    Heads,
    Norm,
    Relative,
    Residual,
    Rotary,
    Sequences,
    TableGradients,
    Window,
    state_dtype,
)
from tests.judging import DTYPES, OPERATION, SLOW, assert_as_accurate
from tests.portable import PlainProducts

SEED = torch.tensor([0x7ED5_5D16_C761_C23C])
FIELD = Field(0.7, 1.0)


@pytest.fixture(params=DTYPES, ids=lambda dtype: str(dtype)[6:])
def bench(request, backend):
    return Bench(backend, request.param)


class Bench:
    """A back end at one precision, and the judge of its results."""

    def __init__(self, backend, dtype):
        self.dtype, self.device = dtype, torch.device(backend.device)
        self.kernels = backends.load(backend.name, self.device)
        self.operand_dtype = self.kernels.operand_dtype(dtype)

    def random(self, *shape, scale=1.0, centre=0.0):
        """In fp64, but exact at the precision under test."""
        return (torch.randn(shape) * scale + centre).to(self.device, self.dtype).double()

    def operand(self, t):
        return t.to(self.operand_dtype, copy=True)

    def state(self, t):
        return t.to(state_dtype(self.dtype), copy=True)

    def split(self, skip, branch):
        return Branches(self.state(skip), self.operand(branch))

    def dual(self, t):
        return DualPrecision(self.state(t), self.operand(t))

    def sequences(self, lengths):
        offsets = torch.tensor([0, *accumulate(lengths)], device=self.device)
        return Sequences(offsets, sum(lengths), max(lengths))

    def dropout(self, p, site):
        return Dropout(p, SEED.to(self.device), site) if p else None

    def judge(self, got, definition, *inputs):
        with PlainProducts():
            eager = definition(*tree_map_only(torch.Tensor, lambda t: t.to(self.dtype), inputs))
        assert_as_accurate(got, eager, definition(*inputs), OPERATION)


def four_forms(f, x, dy, tx, tdy):
    def pull(x, dy):
        return vjp(f, x)[1](dy)[0]

    y, ty = jvp(f, (x,), (tx,))
    dx, tdx = jvp(pull, (x, dy), (tx, tdy))
    return {"y": y, "dx": dx, "ty": ty, "tdx": tdx}


@pytest.mark.parametrize("shape", [(7, 1200), (45, 13)])
def test_gelu(bench, shape):
    inputs = [bench.random(*shape, scale=scale) for scale in (3, 1, 1, 1)]
    z, dm, tz, tdm = map(bench.operand, inputs)
    k = bench.kernels
    got = {"y": k.gelu(z), "dx": k.gelu_vjp(z, dm), "ty": k.gelu_vjp(z, tz)}
    got["tdx"] = k.gelu_vjp_tangent(z, dm, tz, tdm)
    bench.judge(got, lambda *given: four_forms(nnf.gelu, *given), *inputs)


def test_gelu_far_from_zero(bench):
    z = torch.tensor([[-6e4, -100, -20, 20, 100, 6e4]], device=bench.device)
    z, one = bench.operand(z), bench.operand(torch.ones_like(z))
    slope = (z > 0).to(z.dtype)
    torch.testing.assert_close(bench.kernels.gelu(z), z * slope)
    torch.testing.assert_close(bench.kernels.gelu_vjp_tangent(z, one, one, one), slope)


@pytest.mark.parametrize("name", ACTIVATIONS)
@pytest.mark.parametrize("gated", [False, True], ids=["plain", "gated"])
def test_activate(bench, name, gated):
    rows, width, p = (7, 1152, 0.0) if (name, gated) == ("gelu", True) else (19, 75, 0.3 * gated)
    dropout = bench.dropout(p, 1)

    def activate(z):
        a = z[:, :width]
        m = nnf.gelu(a, approximate="tanh") if name == "gelu_tanh" else getattr(nnf, name)(a)
        m = m * z[:, width:] if gated else m
        numbers = torch.arange(rows, device=z.device)
        return m * dropout_mask(dropout, numbers, width, z.dtype) if p else m

    inputs = [bench.random(rows, parts * width, scale=2) for parts in (1 + gated, 1) * 2]
    (z, dm, tz, tdm), k, kind = map(bench.operand, inputs), bench.kernels, (name, gated, dropout)
    got = {"y": k.activate(z, *kind), "dx": k.activate_vjp(z, dm, *kind)}
    got |= {
        "ty": k.activate_jvp(z, tz, *kind),
        "tdx": k.activate_vjp_tangent(z, dm, tz, tdm, *kind),
    }
    bench.judge(got, lambda *given: four_forms(activate, *given), *inputs)


@pytest.mark.parametrize("name", ACTIVATIONS)
def test_activate_far_from_zero_and_near_it(bench, name):
    z = bench.operand(torch.tensor([[-6e4, -192, 192, 6e4]], device=bench.device))
    k, one = bench.kernels, torch.ones_like(z)
    m, slope = (z.sign(), 0 * z) if name == "tanh" else (z.relu(), (z > 0).to(z.dtype))
    torch.testing.assert_close(k.activate(z, name, False), m)
    torch.testing.assert_close(k.activate_vjp_tangent(z, one, one, one, name, False), slope)
    small = bench.operand(torch.tensor([[0, 2**-10]], device=bench.device))
    expected = small * (1 if name in ("relu", "tanh") else 0.5)
    torch.testing.assert_close(k.activate(small, name, False), expected, rtol=1e-2, atol=0)


@pytest.mark.parametrize(("count", "width"), [(12, 64), (3, 26)])
def test_rotate(bench, count, width):
    qkv, dy = bench.random(2, 5, 3 * count * width)
    cos, sin = bench.random(2, 5, width // 2)

    def definition(qkv, dy, cos, sin):
        def turn(qkv):
            qk, v = qkv.unflatten(1, (3 * count, width)).split([2 * count, count], 1)
            first, second = qk.chunk(2, 2)
            across = torch.cat([-second, first], 2) * sin.repeat(1, 2)[:, None]
            return torch.cat([qk * cos.repeat(1, 2)[:, None] + across, v], 1).flatten(1)

        y, pull = vjp(turn, qkv)
        return {"y": y, "dx": pull(dy)[0]}

    rotary, rotate = Rotary(bench.state(cos), bench.state(sin)), bench.kernels.rotate
    got = {"y": rotate(bench.operand(qkv), rotary, 1), "dx": rotate(bench.operand(dy), rotary, -1)}
    bench.judge(got, definition, qkv, dy, cos, sin)


def dropped(probabilities, dropout, first):
    """They are [heads, queries, keys], of the sequence that starts at the row `first`."""
    if dropout is None:
        return probabilities
    (count, length, _), device = probabilities.shape, probabilities.device
    rows, head = torch.arange(length, device=device), torch.arange(count, device=device)[:, None]
    return probabilities * dropout_mask(dropout, first + rows, length, probabilities.dtype, head)


@pytest.mark.parametrize(
    ("lengths", "count", "width", "p", "radius"),
    [
        ((1, 2, 3, 4, 0, 5, 6, 7, 8), 1, 26, 0.0, None),
        ((33, 17), 2, 32, 0.3, None),
        ((101,), 1, 64, 0.1, None),
        ((9,), 12, 64, 0.0, None),
        ((2, 0, 107), 1, 16, 0.2, 7),
    ],
)
def test_attention(bench, lengths, count, width, p, radius):
    if lengths == (101,) and bench.kernels is backends.module("cpu"):
        lengths = (101, 131)  # more than one of its blocks of queries
    tokens, hidden = sum(lengths), count * width
    places = torch.multinomial(torch.tensor([0, 8.0, 1, 1]), tokens, True).cumsum(0)  # with holes
    window = radius and Window(radius, places.to(bench.device))
    heads = Heads(bench.sequences(lengths), count, bench.dropout(p, 2), window)

    def attend(qkv):
        contexts = []
        for first, last in pairwise([0, *accumulate(lengths)]):
            q, k, v = qkv[first:last].unflatten(1, (3, count, width)).permute(1, 2, 0, 3)
            scores = q @ k.mT * width**-0.5
            if window:
                own = window.places[first:last]
                scores = scores.masked_fill((own - own[:, None]).abs() > radius, -torch.inf)
            contexts.append(dropped(scores.softmax(-1), heads.dropout, first) @ v)
        return torch.cat(contexts, 1).transpose(0, 1).flatten(1)

    inputs = [bench.random(tokens, parts * hidden, scale=1.5) for parts in (3, 1, 3, 1)]
    qkv, dcontext, tqkv, tdcontext = map(bench.operand, inputs)
    k = bench.kernels
    out = k.attention(qkv, heads)
    tout = k.attention_jvp(qkv, out, tqkv, heads)
    got = {"y": out.context, "dx": k.attention_vjp(qkv, out, dcontext, heads), "ty": tout.context}
    got["tdx"] = k.attention_vjp_tangent(qkv, out, dcontext, tqkv, tout, tdcontext, heads)
    bench.judge(got, lambda *given: four_forms(attend, *given), *inputs)


@pytest.mark.parametrize(
    ("terms", "lengths", "p", "holes"),
    [
        ("bias", (21, 2), 0.2, False),
        ("bias queries", (9, 19), 0.0, True),
        ("keys queries", (3, 0, 70), 0.1, False),
        ("keys", (18, 5), 0.0, True),
    ],
)
def test_attention_with_relative_positions(backend, bench, terms, lengths, p, holes):
    """MPNet has the bias, and DeBERTa the others. Some distances are past the radius."""
    count, width, radius, size, scale = 2, 26, 9, 7, 0.125
    usual = torch.bfloat16 if 70 in lengths else torch.float64
    if backend.interpreted and bench.dtype != usual and not SLOW:
        pytest.skip("the interpreter is slow: set IMKERN_SLOW=1")
    if 70 in lengths and backend.name == "cpu":
        lengths = (*lengths, 131)  # more than one of its blocks of queries
    if "bias" in terms:  # or its gradient would have too few numbers to judge
        radius, size = 15, 61
    tokens, hidden, dropout = sum(lengths), count * width, bench.dropout(p, 2)
    gaps = torch.multinomial(torch.tensor([0, 8.0, holes, holes]), tokens, True)
    places = gaps.cumsum(0).to(bench.device)
    buckets = torch.randint(size, (2 * radius + 1,), device=bench.device)
    if not holes:  # as DeBERTa's, which never skip a bucket
        buckets = (torch.arange(2 * radius + 1) * min(size, 2 * radius) // (2 * radius + 1)).to(
            buckets
        )
    shapes = {"bias": (size, count), "keys": (hidden, size), "queries": (hidden, size)}
    tables = {name: bench.random(*shapes[name]) for name in terms.split()}

    def attend(qkv, tables):
        contexts = []
        for first, last in pairwise([0, *accumulate(lengths)]):
            q, k, v = qkv[first:last].unflatten(1, (3, count, width)).permute(1, 2, 0, 3)
            distances = places[first:last, None] - places[first:last]
            bucket = buckets[distances.clamp(-radius, radius) + radius]
            scores = q @ k.mT
            for name, rows in ("keys", q[:, :, None]), ("queries", k[:, None]):
                if name in tables:
                    vectors = tables[name].view(count, width, size).mT[:, bucket]
                    scores = scores + (rows * vectors).sum(3)
            scores = scores * scale + (tables["bias"].T[:, bucket] if "bias" in tables else 0)
            contexts.append(dropped(scores.softmax(-1), dropout, first) @ v)
        return torch.cat(contexts, 1).transpose(0, 1).flatten(1)

    def definition(tables, qkv, dy, tqkv, tdy):
        def pull(qkv, dy):
            return vjp(attend, qkv, tables)[1](dy)

        y, ty = jvp(lambda qkv: attend(qkv, tables), (qkv,), (tqkv,))
        (dx, dtables), (tdx, tdtables) = jvp(pull, (qkv, dy), (tqkv, tdy))
        sums = {n: torch.cat([t + 2 * dtables[n], t + 2 * tdtables[n]]) for n, t in tables.items()}
        return {"y": y, "dx": dx, "ty": ty, "tdx": tdx, **sums}

    def states():
        return {name: bench.state(table) for name, table in tables.items()}

    def heads(sums=None):
        into = sums and TableGradients(**sums, scale=2.0)
        relative = Relative(scale, buckets, **states(), places=places, into=into)
        return Heads(bench.sequences(lengths), count, dropout, None, relative)

    inputs = [bench.random(tokens, parts * hidden, scale=1.5) for parts in (3, 1, 3, 1)]
    (qkv, dy, tqkv, tdy), k, sums, tsums = (
        map(bench.operand, inputs),
        bench.kernels,
        states(),
        states(),
    )
    out = k.attention(qkv, heads())
    tout = k.attention_jvp(qkv, out, tqkv, heads())
    got = {"y": out.context, "dx": k.attention_vjp(qkv, out, dy, heads(sums)), "ty": tout.context}
    got["tdx"] = k.attention_vjp_tangent(qkv, out, dy, tqkv, tout, tdy, heads(tsums))
    got |= {name: torch.cat([sums[name], tsums[name]]) for name in tables}
    bench.judge(got, definition, tables, *inputs)
    if holes:
        assert torch.equal(k.attention_vjp(qkv, out, dy, heads()), got["dx"])


def test_local_attention_reads_nothing_far_outside_its_window(bench):
    if bench.kernels is backends.module("torch"):
        pytest.skip("it spells out the formula, with a mask")
    window = Window(3, torch.arange(130, device=bench.device))
    heads, k = Heads(bench.sequences([130]), 1, None, window), bench.kernels
    qkv, dcontext = bench.operand(bench.random(130, 48)), bench.operand(bench.random(130, 16))
    out = k.attention(qkv, heads)
    qkv[-1] = dcontext[-1] = torch.nan  # a product with a masked zero would spread it
    spoilt = k.attention(qkv, heads).context
    assert spoilt[:32].isfinite().all()
    assert spoilt[-4:].isnan().all()
    assert k.attention_vjp(qkv, out, dcontext, heads)[:32].isfinite().all()


class NormCase:
    EPS = 1e-5

    def __init__(self, bench, width, p, biased=True):
        self.shape = (12, width)
        self.weight, self.bias = (
            bench.random(width, scale=0.3, centre=1),
            biased * bench.random(width),
        )
        self.norm = Norm(
            bench.state(self.weight),
            bench.state(self.bias) if biased else None,
            self.EPS,
            bench.dropout(p, 1),
        )
        self.s, self.ts = bench.random(2, *self.shape, centre=0.5), bench.random(2, *self.shape)

    def total(self, s):
        skip, branch = s
        if self.norm.dropout:
            rows = torch.arange(len(skip), device=s.device)
            branch = branch * dropout_mask(self.norm.dropout, rows, self.shape[1], s.dtype)
        return skip + branch

    def __call__(self, s):
        weight, bias = self.weight.to(s.dtype), self.bias.to(s.dtype)
        return nnf.layer_norm(self.total(s), self.shape[1:], weight, bias, self.EPS)


def stacked(split):
    return torch.stack([term.double() for term in split])


NORM_SHAPES = pytest.mark.parametrize(("width", "p"), [(312, 0.0), (768, 0.2), (37, 0.5)])


@NORM_SHAPES
def test_add_norm(bench, width, p):
    case, k, operand = NormCase(bench, width, p), bench.kernels, bench.operand_dtype
    dy, tdy = bench.random(2, *case.shape)
    y, normed = k.add_norm(bench.split(*case.s), case.norm)
    ty, tnormed = k.add_norm_jvp(normed, bench.split(*case.ts), case.norm)
    ds = k.add_norm_vjp(normed, bench.state(dy), case.norm, operand)
    tds = k.add_norm_vjp_tangent(
        normed, bench.state(dy), tnormed, bench.state(tdy), case.norm, operand
    )
    got = {"y": y.state, "dx": stacked(ds), "ty": ty.state, "tdx": stacked(tds)}
    bench.judge(got, lambda *given: four_forms(case, *given), case.s, dy, case.ts, tdy)
    for dual in (y, ty):
        assert torch.equal(dual.operand, dual.state.to(operand))
    assert ds.skip.data_ptr() != ds.branch.data_ptr()


@NORM_SHAPES
def test_residual(bench, width, p):
    case, kernels = NormCase(bench, width, p), bench.kernels
    (h, x, v), k = bench.random(3, *case.shape), bench.random(case.shape[0])

    def definition(s, ts, h, x, v, k):
        y, ty = jvp(case, (s,), (ts,))
        r = h - x - FIELD.scale * (y - h)
        u = v - FIELD.scale * (ty - v) + k[:, None] * r
        forms = four_forms(case, s, r, ts, u)
        return {"r": r, "u": u, "ds": forms["dx"], "tds": forms["tdx"]}

    out, normed, ds = kernels.residual(
        bench.split(*case.s), bench.state(h), bench.state(x), case.norm, FIELD
    )
    u, _, tds = kernels.residual_tangent(
        normed, out.r, bench.split(*case.ts), bench.state(v), bench.state(k), case.norm, FIELD
    )
    got = {"r": out.r, "u": u, "ds": stacked(ds), "tds": stacked(tds)}
    bench.judge(got, definition, case.s, case.ts, h, x, v, k)
    torch.testing.assert_close(out.squares, out.r.square().sum(1))


@pytest.mark.parametrize(("width", "p", "branched"), [(768, 0.0, False), (37, 0.4, True)])
def test_pre_norm(bench, width, p, branched):
    case, k = NormCase(bench, width, p, biased=branched), bench.kernels
    dy, tdy = bench.random(2, 2, *case.shape)
    s, ts = (t * torch.tensor([1, branched]).to(t)[:, None, None] for t in (case.s, case.ts))

    def given(s):
        return bench.state(s[0]), bench.operand(s[1]) if branched else None

    def both(s):
        return torch.stack([case.total(s), case(s)])

    y, normed = k.pre_norm(*given(s), case.norm, bench.operand_dtype)
    ty, tnormed = k.pre_norm_jvp(normed, *given(ts), case.norm, bench.operand_dtype)
    ds = k.pre_norm_vjp(normed, bench.split(*dy), case.norm)
    tds = k.pre_norm_vjp_tangent(
        normed, bench.operand(dy[1]), tnormed, bench.split(*tdy), case.norm
    )
    got = dict(zip(("y", "dx", "ty", "tdx"), map(stacked, (y, ds, ty, tds)), strict=True))
    bench.judge(got, lambda *inputs: four_forms(both, *inputs), s, dy, ts, tdy)


def test_bare_residual_and_explicit_step(bench):
    inputs, kernels = (*bench.random(5, 9, 312), bench.random(9)), bench.kernels

    def definition(y, h, x, ty, v, k):
        r = h - x - FIELD.scale * (y - h)
        u = v - FIELD.scale * (ty - v)
        return {"r": r, "u": u, "u + k r": u + k[:, None] * r, "h": x + FIELD.scale * (y - x)}

    (y, h, x, ty, v, k), operand = map(bench.state, inputs), bench.operand_dtype
    out, rounded = kernels.bare_residual(y, h, x, FIELD, operand)
    duals = {
        "r": DualPrecision(out.r, rounded),
        "u": kernels.bare_residual_tangent(ty, out.r, v, None, FIELD, operand),
        "u + k r": kernels.bare_residual_tangent(ty, out.r, v, k, FIELD, operand),
        "h": kernels.explicit_step(y, x, FIELD, operand),
    }
    bench.judge({name: dual.state for name, dual in duals.items()}, definition, *inputs)
    assert all(torch.equal(dual.operand, dual.state.to(operand)) for dual in duals.values())
    torch.testing.assert_close(out.squares, out.r.square().sum(1))


def test_anderson_step(bench):
    """More steps than it remembers, on given outputs. One sequence starts at its solution."""
    lengths, tol = (2, 0, 3, 1), 1e-2
    config, sequences = (
        IMConfig(solver="anderson", steps=7, step_size=FIELD.scale, tol=tol),
        bench.sequences(lengths),
    )
    h, x = bench.random(2, sum(lengths), 130)
    ys = bench.random(config.steps, *h.shape)
    x[-1] = ys[:, -1] = h[-1]

    def definition(h, x, ys):
        outputs, pad = iter(ys), sequences.pad

        def f(h):
            return FIELD.scale * (pad(next(outputs)) - h)

        return {
            "h": sequences.pack(
                accelerate(f, pad(x), pad(h), sequences.padding()[..., None], config)
            )
        }

    after, history = bench.dual(h), bench.kernels.history(bench.state(x), sequences)
    for number, y in enumerate(bench.state(ys)):
        arguments = bench.state(x), y, FIELD, history, number, tol, sequences
        after, all_stopped = bench.kernels.anderson_step(after, *arguments)
        assert not all_stopped
    bench.judge({"h": after.state}, definition, h, x, ys)
    assert torch.equal(after.state[-1], bench.state(h)[-1])
    assert torch.equal(after.operand, after.state.to(bench.operand_dtype))


def slope(r, dh):
    return 2 * (r - FIELD.scale * (dh - r))


def test_fixed_step(bench):
    h, r, dh = bench.random(3, 9, 312)
    after = bench.kernels.fixed_step(bench.dual(h), bench.state(r), bench.state(dh), FIELD, 0.1)
    bench.judge({"h": after.state}, lambda h, r, dh: {"h": h - 0.1 * slope(r, dh)}, h, r, dh)
    assert torch.equal(after.operand, after.state.to(bench.operand_dtype))


def test_polyak_step(bench):
    lengths, lr = (3, 0, 1, 40, 2, 2, 3, 1, 4, 2), 0.05
    sequences = bench.sequences(lengths)
    owner = sequences.owner
    h, r, dh, c = bench.random(4, sum(lengths), 26)
    dh *= 4 ** (owner[:, None] % 2)  # so that some sequences are capped at lr, and some are not

    def definition(h, r, dh, c):
        def totals(t):
            return torch.stack([part.sum() for part in t.split(lengths)])[owner][:, None]

        def step(g, r):
            return h - (totals(r * r) / totals(g * g)).clamp(max=lr) * g

        after, pull = vjp(step, slope(r, dh), r)
        dg, dr = pull(c)
        return {"h": after, "v": -dg, "k r": -dr / 2}

    residual = Residual(bench.state(r), bench.state(r).square().sum(1))
    after, step = bench.kernels.polyak_step(
        bench.dual(h), residual, bench.state(dh), FIELD, lr, sequences
    )
    v, k = bench.kernels.polyak_step_vjp(step, bench.dual(c), lr, sequences)
    assert (step.size < lr).any()
    assert (step.size == lr).any()
    got = {"h": after.state, "v": v.state, "k r": k[:, None] * residual.r}
    bench.judge(got, definition, h, r, dh, c)


def test_polyak_step_at_the_solution_stays_there(bench):
    h, sequences = bench.dual(bench.random(3, 26)), bench.sequences([3])
    zero = torch.zeros_like(h.state)
    residual = Residual(zero, zero.sum(1))
    after, step = bench.kernels.polyak_step(h, residual, zero, FIELD, 0.1, sequences)
    v, k = bench.kernels.polyak_step_vjp(step, h, 0.1, sequences)
    assert torch.equal(after.state, h.state)
    assert not v.state.any()
    assert not k.any()


@pytest.mark.parametrize(("tokens", "inputs", "heights"), [(5, 312, [26] * 3), (530, 70, [410])])
def test_product(bench, tokens, inputs, heights):
    outputs = sum(heights)
    weight, bias = bench.random(outputs, inputs), bench.random(outputs)
    x, dy, dx = (bench.random(tokens, width) for width in (inputs, outputs, inputs))
    dweight = bench.random(heights[0], inputs)

    def definition(weight, bias, x, dy, dx, dweight):
        return {
            "y": nnf.linear(x, weight, bias),
            "ty": nnf.linear(x, weight),
            "y + skip": nnf.linear(x, weight, bias) + dy,
            "z": nnf.linear(x, weight, bias),
            "m": nnf.gelu(nnf.linear(x, weight, bias)),
            "m alone": nnf.gelu(nnf.linear(x, weight, bias)),
            "dx": dy @ weight,
            "dx added": dx + dy @ weight,
            "dweight": dweight + 2 * dy[:, -heights[0] :].T @ x,
        }

    blocks = (t.to(bench.dtype).split(heights) for t in (weight, bias))
    product = bench.kernels.product(*blocks, bench.dtype)
    left, right, total = bench.operand(dy), bench.operand(x), bench.state(dweight)
    product.accumulate(total, left[:, -heights[0] :], right, 2.0)
    got = {
        "y": product.apply(right, bias=True),
        "ty": product.apply(right, bias=False),
        "y + skip": product.apply(right, bias=True, skip=bench.state(dy)),
        **dict(zip("zm", product.apply_gelu(right, keep=True), strict=True)),
        "m alone": product.apply_gelu(right, keep=False)[1],
        "dx": product.transpose(left),
        "dx added": product.transpose(left, into=bench.state(dx)),
        "dweight": total,
    }
    bench.judge(got, definition, weight, bias, x, dy, dx, dweight)


@pytest.mark.parametrize("tokens", [3, 300])
def test_column_sums(bench, tokens):
    (dy, x), start = bench.random(2, tokens, 312), bench.random(312)
    got = {"bias": bench.state(start), "gain": bench.state(start)}
    wide = bench.operand(torch.cat([x, dy], dim=1))
    bench.kernels.column_sums(got["bias"], wide[:, 312:], None, 2.0)
    bench.kernels.column_sums(got["gain"], bench.operand(dy), bench.state(x), 2.0)

    def definition(dy, x, start):
        return {"bias": start + 2 * dy.sum(0), "gain": start + 2 * (dy * x).sum(0)}

    bench.judge(got, definition, dy, x, start)


def test_first_rows(bench):
    x = bench.state(bench.random(6, 26))
    first = bench.kernels.first_rows(x, bench.sequences((2, 0, 4, 0)))
    assert torch.equal(first, torch.stack([x[0], 0 * x[0], x[2], 0 * x[0]]))


@pytest.fixture
def outer(bench):
    """The back end's embeddings, pooling and norms. The CPU's are steps of its C++ program."""
    return bench.kernels if hasattr(bench.kernels, "embed") else pytest.skip("see tests/engine")


@pytest.mark.parametrize("with_start", [False, True])
def test_embed_and_its_norms(bench, outer, with_start):
    tables = [bench.random(rows, 312) for rows in (11, 2, 5)][with_start:]
    indices = [torch.randint(len(table), (6,), device=bench.device) for table in tables]
    start, skip = bench.random(2, 6, 312)
    weight, bias = bench.random(2, 312)
    norm = Norm(bench.state(weight), bench.state(bias), 1e-5, None)

    def definition(tables, start, skip, weight, bias):
        total = sum(table[i] for table, i in zip(tables, indices, strict=True)) + with_start * start
        return {
            "sum": total,
            "normed": nnf.layer_norm(total, [312], weight, bias, 1e-5),
            "with a skip": nnf.layer_norm(total + skip, [312], weight, bias, 1e-5),
            "length 1": total / total.norm(dim=1, keepdim=True),
        }

    lookups = [(table.to(bench.dtype), i) for table, i in zip(tables, indices, strict=True)]
    given = bench.state(start) if with_start else None, lookups
    total = outer.embed(*given)
    got = {"sum": total, "normed": outer.layer_norm(total, None, norm)}
    got["with a skip"] = outer.layer_norm(total, bench.state(skip), norm)
    got["length 1"] = outer.normalize(total)
    bench.judge(got, definition, tables, start, skip, weight, bias)
    assert not outer.normalize(0 * total).any()
    if outer is not backends.module("torch"):
        rounded = outer.embed(*given, norm, bench.dtype)
        torch.testing.assert_close(rounded, got["normed"].to(bench.dtype))


@pytest.mark.parametrize("skipped", [None, (1, 0, 3, 2, 0)])
def test_pool(bench, outer, skipped):
    lengths, width = (3, 0, 41, 2, 1), 70
    x = bench.random(sum(lengths), width, centre=-2)

    def definition(x):
        pooled = []
        for rows, skip in zip(x.split(lengths), skipped or [0] * 5, strict=True):
            ranks, rows = torch.arange(1, len(rows) + 1).to(x)[skip:, None], rows[skip:]
            if not len(rows):
                pooled.append(x.new_zeros(len(POOLINGS) * width))
                continue
            modes = {"first": rows[0], "last": rows[-1], "max": rows.amax(0)}
            modes["mean"] = sum(rows) / len(rows)  # term by term, as in tests/portable.py
            modes["mean_sqrt"] = sum(rows) / len(rows) ** 0.5
            modes["weighted_mean"] = sum(ranks * rows) / ranks.sum()
            pooled.append(torch.cat([modes[name] for name in POOLINGS]))
        return {"pooled": torch.stack(pooled)}

    prompts = skipped and torch.tensor(skipped, device=bench.device)
    got = outer.pool(bench.state(x), bench.sequences(lengths), prompts, POOLINGS)
    bench.judge({"pooled": got}, definition, x)


TERMS = (1, 0, 37, 2, 17)


@pytest.mark.parametrize("bench", DTYPES[:2], indirect=True, ids=str)  # factors are state
@pytest.mark.parametrize(("rank", "width"), [(2, 312), (19, 26)])
def test_segments(bench, rank, width):
    count, other = sum(TERMS), (41, 0, 3)
    down, across = bench.sequences(TERMS), bench.sequences(other)
    inputs = [
        bench.random(count, rank + 3),
        *bench.random(2, count, width),
        bench.random(len(TERMS)),
        *bench.random(2, count, sum(other)),
    ]

    def definition(e, v, w, alpha, ee, vv):
        def each(f, *tensors):
            return [f(*parts) for parts in zip(*(t.split(TERMS) for t in tensors), strict=True)]

        def blocks(rows):
            return torch.stack([block.sum() for block in rows.split(other, 1)])

        sums = torch.stack(each(torch.sum, v * w)), torch.stack(each(blocks, ee * vv)).flatten()
        return {
            "outer": torch.stack(each(lambda e, v: e[:, 3:].T @ v, e, v)),
            "scaled": v * alpha.repeat_interleave(torch.tensor(TERMS, device=v.device))[:, None],
            "dots and gram": torch.cat(sums),  # five numbers alone are too few for an RMS error
        }

    (e, v, w, alpha, ee, vv), k = map(bench.state, inputs), bench.kernels
    sums = k.segment_dots(v, w, down), k.segment_gram(ee, vv, down, across).flatten()
    got = {
        "outer": k.segment_outer(e[:, 3:], v, down),
        "scaled": k.segment_scale(v, alpha, down),
        "dots and gram": torch.cat(sums),
    }
    bench.judge(got, definition, *inputs)
