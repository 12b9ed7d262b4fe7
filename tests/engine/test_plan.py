"""A plan is data, and the C++ that runs one."""

import re
from collections import Counter
from dataclasses import replace
from itertools import combinations

import numpy
import pytest
import torch

import imkern
from imkern import IMConfig
from imkern.on_transformers.modules import read_spec
from imkern.runtime.arrays import DType, as_tensor
from imkern.runtime.compiled.processor import library
from imkern.runtime.contract import ACTIVATIONS, POOLINGS
from imkern.runtime.engine.forward import plan_of
from imkern.runtime.engine.frozen import Engine
from imkern.runtime.engine.fusion import for_gpu
from imkern.runtime.engine.operations import TEXTS, Buffer, Kernel, PlanError
from imkern.runtime.engine.plan import BAND, chains, places
from imkern.runtime.engine.planner import Target
from imkern.runtime.engine.request import Request
from imkern.runtime.engine.spec import Dense, HeadSpec, Normalize, leaves, outline
from tests.judging import MODEL, assert_as_accurate
from tests.support import BLOCK_FAMILIES, batch_of, clone, tiny_classifier, tiny_model

CPU = torch.device("cpu")
SOLVERS = [None, IMConfig(steps=3), IMConfig(solver="polyak", steps=2)]


def plan_for(family, config, **sizes):
    model = tiny_classifier(family, **sizes)
    return imkern.optimize(
        imkern.apply(model, config) if config else model, frozen=True
    ).engine.plan


def test_it_can_be_printed_and_counted():
    plan = plan_for("bert", IMConfig(layers=[0], steps=3))
    counts = Counter(str(operation.kernel) for operation in plan.operations)
    assert (counts["embed"], counts["attention"], counts["anderson_step"]) == (1, 5, 3)
    lines = str(plan).splitlines()
    assert len(lines) == len(plan.inputs) + len(plan.operations) + 1
    assert "float32[tokens, 72] = product fp32(matrix=" in str(plan)
    assert "float32[texts, 2] = product fp32(" in lines[-2]


@pytest.mark.filterwarnings("ignore:imkern has no .* instructions")
def test_buffers_have_their_real_types():
    text = str(imkern.optimize(tiny_classifier(hidden=32, inner=64), precision="int8").engine.plan)
    assert re.search(r"scaled int8\[tokens, 32\] = convert", text)
    assert re.search(r"bfloat16\[tokens, 64\] = product \w+\(matrix=w\d+ in int8", text)


@pytest.mark.parametrize("config", SOLVERS)
@pytest.mark.parametrize("family", BLOCK_FAMILIES)
def test_nothing_is_written_for_a_backward_pass_that_does_not_come(family, config):
    plan = plan_for(family, config)
    read = {buffer for operation in plan.operations for buffer in operation.reads}
    kept = {
        buffer
        for operation in plan.operations
        for buffer in leaves(operation.results.get("normed"), Buffer)
    }
    assert kept <= read
    assert bool(kept) == (config is SOLVERS[2])


def test_the_plan_for_a_gpu_shows_what_is_fused():
    model = imkern.apply(tiny_classifier(dtype=torch.bfloat16), IMConfig([0], 1, "polyak"))
    target = Target(DType.BFLOAT16, DType.BFLOAT16, narrow=True)
    plan = for_gpu(plan_of(outline(read_spec(model)[0])[0], target))
    kernels = Counter(str(operation.kernel) for operation in plan.operations)
    assert {"embed_norm", "transpose_gelu_vjp", "transpose_slope", "apply_activated"} <= {*kernels}
    assert not {"gelu_vjp", "slope", "polyak_step", "activate"} & {*kernels}
    assert "explicit_step(y=add_norm(add_norm(%" in str(plan)
    norms = [operation for operation in plan.operations if operation.kernel is Kernel.ADD_NORM]
    assert {norm["y"].state for norm in norms} == {None}


@pytest.mark.parametrize(
    ("change", "message"),
    [
        (lambda step: {"x": None}, "None does not fit"),
        (lambda step: {"x": replace(step["x"], width=25)}, "does not fit"),
        (lambda step: {"x": replace(step["x"], rows=TEXTS)}, "does not fit"),
        (lambda step: {"x": replace(step["x"], dtype=DType.INT8, words=16)}, "does not fit"),
        (lambda step: {"skip": replace(step["y"], dtype=DType.BFLOAT16, words=16)}, "does not fit"),
        (lambda step: {"matrix": replace(step["matrix"], dtype=DType.INT8)}, "their precision"),
        (lambda step: {"bias": step["x"]}, "stands where"),
        (lambda step: {"weight": step["matrix"]}, "takes no weight"),
        (lambda step: {"x": replace(step["x"])}, "nothing has written"),
    ],
)
def test_a_wrong_rewrite_fails_at_once(change, message):
    plan = plan_for("bert", None)
    first = next(step for step in plan.operations if step.kernel is Kernel.PRODUCT)
    with pytest.raises(PlanError, match=message):
        plan.with_operations(
            step.changed(**change(step)) if step is first else step for step in plan.operations
        )


def test_a_kernel_mixes_rows_if_it_is_told_where_texts_start():
    for kernel in Kernel:
        assert kernel.mixes_rows == bool({"sequences", "heads"} & {*kernel.operands}), kernel


@pytest.mark.parametrize("config", SOLVERS)
def test_buffers_that_live_together_never_overlap(config):
    plan = plan_for("modernbert", config)
    starts = places(plan, 16)
    for (a, (_, a_last)), (b, (b_first, _)) in combinations(plan.lifetimes.items(), 2):
        in_one_chain = any(a_last in chain and b_first in chain for chain in chains(plan))
        together = b_first <= a_last or (in_one_chain and starts[a][0] != BAND)
        if starts[a][0] == starts[b][0] and together:
            low, high = sorted((a, b), key=starts.get)
            assert starts[low][1] + low.copies * low.width <= starts[high][1]


def test_the_workspace_does_not_grow_with_the_layers():
    shallow, deep = (places(plan_for("bert", None, layers=n), 16) for n in (5, 9))
    assert set(deep.values()) == set(shallow.values())


@pytest.mark.parametrize("width", [512, 1152])
def test_no_size_of_a_weight_is_mistaken_for_that_of_a_call(width):
    model = tiny_model(dtype=torch.float32, layers=1, inner=width, vocab_size=width)
    batch = batch_of(5, 5)
    torch.testing.assert_close(imkern.optimize(model, frozen=True)(**batch), model(**batch))


def test_a_loop_that_has_converged_is_left():
    config = IMConfig(steps=1000, tol=1e-2, step_size=0.3, layers=[0])
    model, batch = imkern.apply(tiny_model(dtype=torch.float32), config), batch_of(5, 5)
    fast = imkern.optimize(model, frozen=True)
    assert len(set(fast.engine.plan.exits.values())) == 1
    torch.testing.assert_close(fast(**batch), model(**batch))


@pytest.mark.parametrize("skipped", [None, [2, 0, 1, 9]])
def test_each_pooling_and_activation_in_a_program_is_its_formula(skipped):
    model, width = tiny_model(dtype=torch.float32), 24 * len(POOLINGS)
    weights = torch.randn(width, width) * width**-0.5 * 2
    request = Request(numpy.array([0, 20, 20, 23, 27]), numpy.arange(27) + 3)
    request = request._replace(skipped=skipped and numpy.array(skipped))

    def outputs(dtype, backend):
        steps = [
            (),
            *((Dense(weights.to(dtype), None, name),) for name in ACTIVATIONS),
            (Normalize(),),
        ]
        spec = read_spec(clone(model, dtype))[0]
        heads = (spec.with_head(HeadSpec(POOLINGS, one, bool(skipped))) for one in steps)
        return dict(
            enumerate(as_tensor(Engine(one, CPU, None, backend)(request)[0]) for one in heads)
        )

    got = outputs(torch.float32, "cpu")
    assert_as_accurate(got, outputs(torch.float32, "torch"), outputs(torch.float64, "torch"), MODEL)
    assert not got[0][1].any()


def test_a_program_refuses_what_would_leave_its_memory():
    native = library()
    x, y = (native.Buffer("tokens", "float32", 4, 4, 1, place, True) for place in (1, 2))
    program = native.Program([("normalize", {"x": x, "y": y}, 1, 1, 1)], [x, y], 96, 8)
    rows, room = numpy.ones((3, 4), "f4"), numpy.empty(16, "f4")
    program.run(numpy.array([0, 3]), [0, 1], 1, 2, [rows, out := numpy.empty_like(rows)], room)
    assert (out == 0.5).all()
    for offsets, cuts, teams, arrays, workspace in (
        ([0, 4], [0, 1], 1, [rows, out], room),
        ([1, 3], [0, 1], 1, [rows, out], room),
        ([0, 3, 2], [0, 2], 1, [rows, out], room),
        ([0, 3], [0, 2], 1, [rows, out], room),
        ([0, 3], [0, 2, 1], 1, [rows, out], room),
        ([0, 3], [], 1, [rows, out], room),
        ([0, 3], [0, 1], 0, [rows, out], room),
        ([0, 3], [0, 1], 1, [rows], room),
        ([0, 3], [0, 1], 1, [rows.astype("f8"), out], room),
        ([0, 1], [0, 1], 1, [rows[:, ::2], out], room),
        ([0, 3], [0, 1], 1, [rows, out], room[:1]),
    ):
        with pytest.raises(ValueError, match="imkern's kernels need"):
            program.run(numpy.array(offsets), cuts, teams, 2, arrays, workspace)
    narrow = native.Buffer("tokens", "bfloat16", 4, 4, 1, 2, True)
    for name, results, after in (
        *(("unknown", {"y": y}, 1), ("normalize", {"y": y}, 0)),
        *(("normalize", wrong, 1) for wrong in ({"y": "y"}, {"y": narrow}, {"z": y})),
    ):
        with pytest.raises(ValueError, match=r"known steps|another kind|lacks a value"):
            native.Program([(name, {"x": x} | results, after, 0, 0)], [x, y], 96, 8)
