"""The scripts in benches run, at sizes too small to measure anything."""

import json

import pytest
import torch

import imkern
from benches import pages, rivals
from tests.judging import assert_exact, run_python
from tests.support import batch_of, clone, tiny_model


@pytest.mark.parametrize("rival", [rivals.eager, rivals.functional])
@pytest.mark.parametrize("order", [lambda run: run, rivals.by_length], ids=["as given", "sorted"])
@torch.no_grad()
def test_the_rivals_compute_the_default_connection(rival, order):
    model, batch = tiny_model(), batch_of(4, 7, 2, 7, 1)
    real, expected = (
        batch["attention_mask"].bool(),
        imkern.apply(clone(model), rivals.CONFIG)(**batch)[0],
    )
    assert_exact({"h": order(rival(model))(batch)[real]}, {"h": expected[real]})


def test_a_suite_saves_a_versioned_record_with_every_contender(tmp_path):
    suite, path = "benches/test_kernels.py::test_product[apply-16]", tmp_path / "kernels.json"
    options = "--rounds=2", f"--benchmark-json={path}"
    run_python("-m", "pytest", suite, *options, PYTEST_XDIST_WORKER=None)  # or it times nothing
    record = json.loads(path.read_text())
    assert list(record) == ["format", "hardware", "threads", "versions", "cases"]
    assert record["versions"]["torch"] == torch.__version__
    assert [record["cases"][0]["contenders"][name]["runs"] for name in ("imkern", "torch")] == [
        2,
        2,
    ]


@pytest.mark.parametrize("page", pages.PAGES, ids=lambda page: page.name)
def test_the_manuals_tables_are_those_of_the_results(page):
    assert "<!-- end -->" in page.read_text()
    assert pages.filled(page) == page.read_text(), "run python -m benches.pages"
