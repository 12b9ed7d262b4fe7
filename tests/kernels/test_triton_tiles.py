"""How Triton's attention and norms divide their work, which must not change their results."""

from itertools import accumulate

import pytest
import torch
from torch.utils._pytree import tree_leaves

from imkern.runtime import backends
from imkern.runtime.contract import (
    Branches,
    Dropout,
    Field,
    Heads,
    Norm,
    Relative,
    Sequences,
    TableGradients,
    Window,
)
from tests.judging import GPU, assert_exact, error

pytest.importorskip("triton")

from imkern.on_torch.kernels import triton as kernels
from imkern.on_torch.kernels.triton import (
    attention_tiles,
    inference_attention,
    norm,
    self_attention,
    tiles,
)

FORMULAS = backends.module("torch")


def sequences_of(*lengths, longest=None):
    offsets = torch.tensor([0, *accumulate(lengths)], device=GPU)
    return Sequences(offsets, sum(lengths), longest or max(lengths))


def dropout():
    return Dropout(0.2, torch.tensor([7], device=GPU), 2)


@pytest.mark.parametrize("lengths", [(9, 0, 4, 1, 0, 0, 17, 8, 5, 0), (1, 5, 9, 1, 13), (0, 0)])
def test_each_real_tile_is_listed_once_and_the_spare_ones_are_empty(lengths, monkeypatch):
    monkeypatch.setattr(attention_tiles, "_BLOCK", 4)
    sequences = sequences_of(*lengths, longest=32)
    programs = attention_tiles.programs_for(sequences, 4)
    real = [
        [start, length, tile]
        for start, length in zip(accumulate(lengths, initial=0), lengths, strict=False)
        for tile in range(-(-length // 4))
    ]
    assert programs.tiles.tolist() == real + [[0, 0, 0]] * (programs.number - len(real))
    assert programs.number < len(real) + len(lengths)
    assert attention_tiles.programs_for(sequences, 4).tiles is programs.tiles


def test_sequences_of_one_length_need_no_list():
    sequences = sequences_of(*[128] * 32)
    assert attention_tiles.programs_for(sequences, 64).number == 64
    assert not sequences.tile_lists


def test_the_grid_is_known_without_reading_a_length():
    """So a graph can replay it. Meta tensors have no numbers to read."""
    sequences = Sequences(torch.empty(33, dtype=torch.int64, device="meta"), 1024, 512)
    sequences.tile_lists[64] = sequences.offsets
    assert attention_tiles.programs_for(sequences, 64).number == 47  # and not 32 * 8


@pytest.fixture
def hoppers_tiles(monkeypatch):
    """Only sm_90 lists the whole tile, since it spills elsewhere."""
    monkeypatch.setattr(self_attention, "architecture", lambda device: 90)


@pytest.mark.usefixtures("hoppers_tiles")
@pytest.mark.parametrize("masked", [False, True])
def test_each_tile_of_attentions_vjp(masked):
    sequences, jobs = sequences_of(3, 0, 128 - 59 * masked), []
    window = Window(9, torch.arange(sequences.tokens, device=GPU) * 2)
    heads = Heads(sequences, 2, dropout(), None) if masked else Heads(sequences, 1, None, window)
    qkv, d = (torch.randn(sequences.tokens, 52 * n).to(GPU, torch.float16) for n in (3, 1))
    out = FORMULAS.attention(qkv, heads)

    def choose(job):
        jobs.append(job)
        return job.candidates[0]

    inference_attention.chosen_attention_vjp(qkv, out, d, heads, choose=choose)
    truth = FORMULAS.attention_vjp(qkv.double(), out, d.double(), heads)
    assert any("whole" in tile for tile in jobs[0].candidates)
    for tile in jobs[0].candidates:
        assert error(jobs[0].run(tile)[0], truth) < torch.finfo(torch.float16).eps, tile


@pytest.mark.usefixtures("hoppers_tiles")
def test_a_choice_of_the_whole_tile_never_reaches_a_longer_text():
    offered = {}

    def choose(job):
        assert offered.setdefault(job.name, job.candidates) == job.candidates
        return job.candidates[0]

    qkv = torch.randn(2, 48).to(GPU, torch.float16)
    for longest in 2, 65, 128, 129:
        heads = Heads(sequences_of(2, longest=longest), 1, None)
        out = FORMULAS.attention(qkv, heads)
        inference_attention.chosen_attention_vjp(qkv, out, out.context, heads, choose=choose)
    assert [any("whole" in tile for tile in own) for own in offered.values()] == [True, False]


@pytest.mark.parametrize(("count", "buckets", "bias"), [(17, 5, 0.0), (1, 40, 800.0)])
def test_relative_positions_with_many_heads_or_buckets_or_a_large_bias(count, buckets, bias):
    """The large bias would overflow for the queries past a text's end."""
    tables = [torch.randn(buckets, count) + bias, *torch.randn(2, 4 * count, buckets)]
    tables = [table.to(GPU, torch.float64) for table in tables]
    qkv, d = (torch.randn(3, 4 * count * n).to(GPU, torch.float64) for n in (3, 1))
    table, places = torch.linspace(0, buckets - 1, 5).long().to(GPU), torch.arange(3, device=GPU)

    def gradients(back_end):
        into = TableGradients(*map(torch.zeros_like, tables))
        heads = Heads(
            sequences_of(3), count, None, None, Relative(0.5, table, *tables, places, into)
        )
        dqkv = back_end.attention_vjp(qkv, FORMULAS.attention(qkv, heads), d, heads)
        return {"qkv": dqkv, "bias": into.bias, "keys": into.keys, "queries": into.queries}

    assert_exact(gradients(kernels), gradients(FORMULAS))


@pytest.mark.parametrize("tile", tiles.tiles("norm", 90)[1:], ids=str)
def test_several_rows_in_a_program_of_the_norms(tile, monkeypatch):
    """Seven rows leave the last program short."""
    skip, branch, tskip, tbranch, h, x, v = torch.randn(7, 7, 37).to(GPU, torch.float64)
    (weight, bias), k = torch.randn(2, 37).to(h), torch.randn(7).to(h)
    settings, field = Norm(weight, bias, 1e-5, dropout()), Field(0.7, 1.0)

    def forms(back_end):
        s, ts = Branches(skip, branch), Branches(tskip, tbranch)
        out, normed, ds = back_end.residual(s, h, x, settings, field)
        u, tnormed, tds = back_end.residual_tangent(normed, out.r, ts, v, k, settings, field)
        y = back_end.pre_norm(*s, settings, torch.float64)
        backward = back_end.pre_norm_vjp(normed, ts, settings)
        tangent = back_end.pre_norm_vjp_tangent(normed, v, tnormed, ts, settings)
        return dict(enumerate(tree_leaves([out, ds, u, tds, y, backward, tangent])))

    monkeypatch.setattr(norm, "tiles_for", lambda rows: [tile])
    assert_exact(forms(kernels), forms(FORMULAS))


@pytest.mark.gpu
@pytest.mark.usefixtures("hoppers_tiles")
@pytest.mark.parametrize("relative", [False, True], ids=["whole", "relative"])
def test_a_ragged_vjp_on_a_full_gpu_is_right_and_the_same_each_time(relative):
    """A race within a program shows only when many programs share a multiprocessor."""
    sequences = sequences_of(*torch.randint(129, (128,)).tolist(), *[5] * 128, longest=128)
    places, buckets = torch.arange(sequences.tokens, device=GPU), torch.arange(201, device=GPU)
    qkv, d = (torch.randn(len(places), 768 * n, device=GPU).half() for n in (3, 1))
    tables = [torch.randn(shape, device=GPU) for shape in ((201, 12), (768, 201), (768, 201))]

    def gradients(back_end, operand, state, *tile):
        own = [table.to(state) for table in tables]
        into = TableGradients(*map(torch.zeros_like, own))
        positions = Relative(0.07, buckets, *own, places, into) if relative else None
        heads, x = Heads(sequences, 12, dropout(), None, positions), qkv.to(operand)
        dqkv = back_end.attention_vjp(x, back_end.attention(x, heads), d.to(x), heads, *tile)
        return [dqkv, *into[:3]] if relative else [dqkv]

    tile = None if relative else tiles.tiles("attention vjp", 90)[-1]
    first = gradients(kernels, torch.float16, torch.float32, tile)
    truth = gradients(FORMULAS, torch.float64, torch.float64)
    assert max(map(error, first, truth)) < 2 * torch.finfo(torch.float16).eps
    for _ in range(20):
        assert all(map(torch.equal, gradients(kernels, torch.float16, torch.float32, tile), first))
