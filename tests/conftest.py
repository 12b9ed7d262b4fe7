import importlib.util
import os

import pytest
import torch

if not torch.cuda.is_available():
    os.environ["TRITON_INTERPRET"] = "1"  # read when a kernel is defined

if "PYTEST_XDIST_WORKER" in os.environ:  # each worker has one core
    os.environ["OMP_NUM_THREADS"] = "1"
    torch.set_num_threads(1)

pytest.register_assert_rewrite("tests.support")

from tests.support import BACKENDS  # noqa: E402


@pytest.fixture(params=BACKENDS, ids=lambda backend: backend.name)
def backend(request):
    if request.param.name == "triton":
        pytest.importorskip("triton")
    return request.param


@pytest.fixture(autouse=True, scope="session")
def _quick_interpreter():
    """Triton patches its language for a launch, then again for each call of a device function.

    That is most of the interpreter's time, and changes nothing.
    """
    if not (os.environ.get("TRITON_INTERPRET") and importlib.util.find_spec("triton")):
        return
    from triton.runtime.interpreter import InterpretedFunction

    patched_call = InterpretedFunction.__call__

    def call(self, *args, **kwargs):
        ours = self.fn.__module__.startswith("imkern.")
        return self.rewrite()(*args, **kwargs) if ours else patched_call(self, *args, **kwargs)

    InterpretedFunction.__call__ = call


@pytest.fixture(autouse=True, scope="session")
def _modernbert_in_fp64():
    """transformers rounds q and k to fp32 as it turns them, which would spoil an fp64 truth."""
    from transformers.models.modernbert import modeling_modernbert as stock

    rounding = stock.apply_rotary_pos_emb

    def rotate(q, k, cos, sin, unsqueeze_dim=1):
        if q.dtype != torch.float64:
            return rounding(q, k, cos, sin, unsqueeze_dim)
        cos, sin = cos.unsqueeze(unsqueeze_dim), sin.unsqueeze(unsqueeze_dim)
        return tuple(x * cos + stock.rotate_half(x) * sin for x in (q, k))

    stock.apply_rotary_pos_emb = rotate


@pytest.fixture(autouse=True)
def _seeded_and_poisoned():
    """In deterministic mode torch.empty is filled with NaN, which exposes unwritten outputs."""
    torch.manual_seed(0)
    torch.use_deterministic_algorithms(True, warn_only=True)
    yield
    torch.use_deterministic_algorithms(False)


def pytest_runtest_setup(item):
    if item.get_closest_marker("gpu") and not torch.cuda.is_available():
        pytest.skip("needs a CUDA device")
