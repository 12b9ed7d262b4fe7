"""Choosing a back end, and the dropout mask that they share."""

import warnings

import pytest
import torch

import imkern
from imkern.errors import UnavailableError
from imkern.on_torch.kernels.torch.dropout import mask
from imkern.runtime import backends
from imkern.runtime.compiled.processor import library
from imkern.runtime.contract import Dropout
from tests.judging import run_python
from tests.support import batch_of, tiny_model


@pytest.fixture
def no_compiler(monkeypatch, tmp_path):
    monkeypatch.setenv("IMKERN_CACHE", str(tmp_path))
    monkeypatch.setenv("CXX", "no-such-compiler")
    caches = (library, backends.load, backends.resolve)
    for cached in caches:
        cached.cache_clear()
    yield
    for cached in caches:
        cached.cache_clear()


def test_auto_takes_the_cpu_kernels():
    assert backends.resolve("auto", torch.device("cpu")) == "cpu"


@pytest.mark.usefixtures("no_compiler")
def test_auto_falls_back_with_one_warning():
    model, batch = tiny_model(), batch_of(3)
    expected = imkern.apply(model, backend="torch")(**batch)[0]
    with warnings.catch_warnings(record=True) as caught:
        warnings.simplefilter("always")
        for _ in range(2):
            assert torch.equal(imkern.apply(model)(**batch)[0], expected)
    (warning,) = caught
    assert "no C++ compiler named 'no-such-compiler'" in str(warning.message)
    assert "Falling back" in str(warning.message)


@pytest.mark.usefixtures("no_compiler")
@pytest.mark.parametrize(
    ("compiler", "message"), [("absent", "no C.. compiler"), ("false", "failed")]
)
def test_a_back_end_asked_for_by_name_raises(monkeypatch, compiler, message):
    monkeypatch.setenv("CXX", compiler)
    with pytest.raises(UnavailableError, match=message):
        imkern.apply(tiny_model(), backend="cpu")(**batch_of(3))


def test_triton_on_the_cpu_needs_the_interpreter():
    pytest.importorskip("triton")
    script = """
import torch
from imkern.runtime import backends
try:
    backends.load("triton", torch.device("cpu"))
except RuntimeError as error:
    print(error)
"""
    assert "TRITON_INTERPRET=1" in run_python("-c", script, TRITON_INTERPRET=None)


def test_dropout_masks_look_independent():
    def draw(seed=1, site=0):
        dropout = Dropout(0.25, torch.tensor([seed]), site)
        return mask(dropout, torch.arange(500), 500, torch.float64)

    base, sigma = draw(), 1 / 500
    assert base.unique().tolist() == [0, 4 / 3]
    assert abs(base.mean() - 1) < 4 * sigma * base.std()
    for other in (draw(2), draw(1 + 2**32), draw(site=1), base.roll(1, 0), base.roll(1, 1)):
        assert abs(torch.corrcoef(torch.stack([base, other]).flatten(1))[0, 1]) < 4 * sigma


def test_dropout_of_one_drops_everything():
    assert not mask(Dropout(1.0, torch.tensor([1]), 0), torch.arange(9), 9, torch.float32).any()
