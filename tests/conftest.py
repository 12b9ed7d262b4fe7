import os

import pytest
import torch

if not torch.cuda.is_available():
    os.environ["TRITON_INTERPRET"] = "1"  # read when a kernel is defined

pytest.register_assert_rewrite("tests.support")

from tests.support import BACKENDS  # noqa: E402


@pytest.fixture(params=BACKENDS, ids=lambda backend: backend.name)
def backend(request):
    if request.param.name == "triton":
        pytest.importorskip("triton")
    return request.param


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
