"""What a card chooses beside its products' tiles: the row kernels, and a solver's later passes."""

import gc
import weakref
from types import SimpleNamespace

import pytest
import torch

import imkern
from imkern import IMConfig
from imkern.errors import UnavailableError
from imkern.on_torch.engine import capture, checks, choices, frozen
from imkern.on_torch.engine.interpreter import Interpreter
from imkern.on_transformers.modules import read_spec
from imkern.runtime import backends
from imkern.runtime.engine.request import Request
from imkern.runtime.engine.spec import outline
from tests.judging import GPU, error
from tests.kernels.test_inference import new_card  # noqa: F401
from tests.support import clone, tiny_layer

triton = pytest.importorskip("triton")

from imkern.on_torch.kernels import cuda  # noqa: E402
from imkern.on_torch.kernels.triton import chosen_rows, launch  # noqa: E402

IDS = torch.tensor([[5, 9, 17]], device=GPU)


def prefer(monkeypatch, fastest):
    """A card on which this candidate wins, and products and attention have no others."""
    timings, choose = [], choices.Choices.__call__

    def seconds(work):
        job, candidate, _ = work.args
        timings.append((job.name, candidate))
        return 0.5 if candidate == fastest else 1.0

    def among_few(self, job):
        return choose(self, job) if fastest in job.candidates else job.candidates[0]

    monkeypatch.setattr(capture, "ColdTimer", lambda device: seconds)
    monkeypatch.setattr(choices.Choices, "__call__", among_few)
    monkeypatch.setattr(choices, "SHAPES", ((1, 1),))
    monkeypatch.setattr(choices, "has_choices", lambda *_: True)
    return timings


@pytest.fixture
def twins(new_card, monkeypatch):  # noqa: F811
    """Triton's row kernels stand in for those in CUDA C++, and note their calls."""
    calls = []

    def twin(kernel):
        return lambda *given: calls.append(kernel.__name__) or kernel(*given)

    rows = {name: twin(kernel) for name, kernel in vars(chosen_rows.TRITON_ROWS).items()}
    monkeypatch.setattr(cuda, "inference_rows", SimpleNamespace(MAX_WIDTH=32, **rows))
    monkeypatch.setattr(frozen, "_has_cuda", lambda device: True)
    return calls


def test_auto_takes_a_faster_kernel_in_cuda_where_it_fits(twins, monkeypatch):
    model, timings = tiny_layer(dtype=torch.float32).to(GPU), prefer(monkeypatch, "cuda")
    fast = imkern.optimize(model, precision="int8", max_length=2)
    twins.clear()
    assert error(fast(IDS)[0], model(IDS)[0]) < 0.05
    assert twins == ["quantize_into"] * 3 + ["norm_into"]  # and not for the 40 inner channels
    timings.clear()
    twins.clear()
    imkern.optimize(model, precision="int8", max_length=2, backend="triton")(IDS)
    assert not timings + twins


def test_a_kernel_in_cuda_that_writes_nothing_is_passed_over(twins, monkeypatch):
    model = tiny_layer(dtype=torch.float16).to(GPU)
    prefer(monkeypatch, "cuda")
    cuda.inference_rows.norm_into = lambda *_: None
    with pytest.warns(RuntimeWarning, match="norm_into .* cuda is passed over"):
        fast = imkern.optimize(model, frozen=True, max_length=2)
    assert error(fast(IDS)[0], clone(model).double()(IDS)[0]) < 4 * torch.finfo(torch.float16).eps


def test_a_build_that_fails_is_named_and_triton_serves(monkeypatch):
    def broken(device):
        raise UnavailableError("building failed")

    assert not frozen._has_cuda(torch.device("cpu"))
    monkeypatch.setattr(cuda.compiled, "is_offered", lambda device: True)
    monkeypatch.setattr(cuda, "library", broken)
    with pytest.warns(RuntimeWarning, match="Only Triton's .* building failed"):
        assert not frozen._has_cuda(torch.device(GPU))


def test_the_cuda_back_end_has_every_operation_of_tritons():
    own, theirs = backends.module("cuda"), backends.module("triton")
    assert all(hasattr(own, name) for name in vars(theirs))
    assert (own.attention is theirs.attention, own.add_norm is theirs.add_norm) == (True, False)


@pytest.mark.parametrize(
    ("family", "solver", "steps"),
    [("bert", "polyak", 2), ("bert", "anderson", 4), ("modernbert", "anderson", 4)],
)
def test_later_passes_in_8_bits_err_as_16_bits_do(family, solver, steps):
    model = tiny_layer(family, dtype=torch.float32, hidden=64, heads=1).to(GPU)
    imkern.apply(model, IMConfig(solver=solver, steps=steps, step_size=0.5), "torch")
    shapes, tensors = outline(read_spec(model)[0])
    kernels, device = backends.module("triton"), model.device
    run = Interpreter(tensors, kernels, torch.bfloat16, device, later_passes=True)
    run.prepare(plan := run.plan(shapes), copy=False)
    request = Request(torch.tensor([0, 3]).numpy(), IDS[0].cpu().numpy())
    full, later = (run(own, request.inputs(shapes, plan))[0] for own in plan.rivals)
    truth = model(IDS)[0][0]
    assert not torch.equal(full, later)
    assert error(later, truth) < 1.25 * error(full, truth)


def iterating(dtype):
    model = tiny_layer(dtype=dtype, hidden=16, heads=1).to(GPU)
    return imkern.apply(model, IMConfig(solver="gradient", steps=1, lr=0.02))


@pytest.mark.usefixtures("new_card")
def test_a_card_takes_later_passes_in_8_bits_where_they_are_faster(monkeypatch):
    monkeypatch.setattr(frozen, "trusted", lambda *_: backends.module("triton"))
    timings, sums = prefer(monkeypatch, "8 bits"), []
    assert not imkern.optimize(iterating(torch.float16), frozen=True).engine.plan.rival
    fast = imkern.optimize(iterating(torch.bfloat16), frozen=True, max_length=2)
    assert [candidate for _, candidate in timings] == ["16 bits", "8 bits"]
    assert "scaled int8" in str(fast.engine.plan)
    monkeypatch.setattr(
        torch, "_int_mm", lambda *given, mm=torch._int_mm: sums.append(1) or mm(*given)
    )
    fast(IDS)
    assert len(sums) == 4  # the step's transposes


def test_later_passes_keep_16_bits_if_int8_fails_its_check(monkeypatch):
    monkeypatch.setattr(torch, "_int_mm", lambda *_: 1 / 0)
    spec = read_spec(iterating(torch.bfloat16))[0]
    with pytest.warns(RuntimeWarning, match="keep 16 bits.*ZeroDivisionError"):
        assert not checks.later_passes_hold(spec, backends.module("triton"), torch.device(GPU))


@pytest.mark.usefixtures("new_card")
def test_a_wrong_int8_kernel_is_found_on_first_use(monkeypatch):
    def doubling(*given, right=chosen_rows.TRITON_ROWS.quantize_into):
        right(*given)
        given[-1].scales.mul_(2)

    monkeypatch.setattr(chosen_rows.TRITON_ROWS, "quantize_into", doubling)
    with pytest.raises(UnavailableError, match="from the fp64 answer"):
        imkern.optimize(tiny_layer(dtype=torch.float32).to(GPU), precision="int8", backend="triton")


def test_a_direct_launch_keeps_the_binary_that_triton_would_unload(monkeypatch):
    class Binary(triton.compiler.CompiledKernel):
        function, packed_metadata, module = 7, (), None

        def __init__(self):
            self._run = lambda *given: launched.append(given[4])

    def dispatch(*_):
        binaries.add(binary := Binary())
        return binary

    launched, binaries = [], weakref.WeakSet()
    driver = SimpleNamespace(get_current_stream=lambda device: 0)
    monkeypatch.setattr(triton.runtime.driver, "_active", driver)
    monkeypatch.setattr(launch, "_dispatch", dispatch)
    monkeypatch.setattr(launch, "_READY", {})
    kernel, x = SimpleNamespace(arg_names=["X"]), torch.zeros(4)
    for _ in range(2):
        launch.launch(kernel, (1,), x)
        gc.collect()
    assert (launched, len(binaries)) == ([7], 1)
