"""`imkern.diagnose`, against dense Jacobians by autograd."""

import copy
import json

import pytest
import torch

import imkern
from imkern import IMConfig
from imkern.on_torch.reference.connection import connection
from imkern.tools.diagnosis.report import recommend
from tests.support import clone, command, save, tiny_model, tiny_tokenizer

TEXT = [{"text": "a good film"}]


@pytest.fixture(scope="module")
def case():
    """The first layer as a function, its input, and what the diagnosis says of it."""
    torch.manual_seed(0)
    model, tokenizer = tiny_model(hidden=8, attn_implementation="eager"), tiny_tokenizer()
    x = model.embeddings(tokenizer(TEXT[0]["text"], return_tensors="pt").input_ids).detach()
    found = imkern.diagnose(
        model, tokenizer, TEXT, config=IMConfig(solver="polyak", step_size=0.3)
    ).report
    return model, x, found


@pytest.mark.parametrize("name", ["paper", "equation9", "chosen"])
def test_spectra_and_residuals(case, name):
    model, x, report = case
    layer, found = model.encoder.layer[0], report["layers"][0][name]
    config = IMConfig.restored(report["settings"][name], name)

    def field(h):
        return config.step_size * (layer(h) - (h if config.phi == "increment" else 0))

    start = x + field(x)
    j = torch.autograd.functional.jacobian(field, start).reshape(x.numel(), -1)
    sigma = float(torch.linalg.matrix_norm(torch.eye(len(j)) - j, 2))
    rate = float(torch.linalg.eigvalsh((j + j.T) / 2)[-1])
    assert found["sigma"] == pytest.approx(sigma, rel=0.01)
    assert found["stable_lr"] == pytest.approx(sigma**-2, rel=0.02)
    assert found["lipschitz"] == pytest.approx(float(torch.linalg.matrix_norm(j, 2)), rel=0.01)
    assert found["growth_rate"] == pytest.approx(rate, abs=0.01)
    with torch.no_grad():
        h = connection(layer, x, None, config)
        left = (h - x - field(h)).norm() / (start - x - field(start)).norm()
    assert (len(found["residuals"]), found["residuals"][-1]) == (6, pytest.approx(float(left)))


@torch.no_grad()
def test_distance_and_growth(case):
    model, x, report = case
    layer = model.encoder.layer[0]
    exact = connection(layer, x, None, IMConfig(solver="anderson", step_size=0.3, steps=60))
    distance = (
        connection(layer, x, None, IMConfig(solver="polyak", step_size=0.3)) - exact
    ).norm() / exact.norm()
    assert report["layers"][0]["chosen"]["distance"] == pytest.approx(float(distance), abs=1e-4)
    noise = torch.randn(x.shape, generator=torch.Generator().manual_seed(1)).double()
    moved = layer(x + 1e-3 * noise * x.norm() / noise.norm()) - layer(x)
    assert report["growth"]["stock"][0] == pytest.approx(
        float(1e3 * moved.norm() / layer(x).norm())
    )


@pytest.mark.parametrize(
    ("config", "words"),
    [
        (IMConfig.paper(lr=1.0), "moves away from the solution"),
        (IMConfig.paper(lr=1.0), "past the largest stable"),
        (IMConfig(solver="polyak", lr=1e-5), "Use solver='anderson'"),
        (IMConfig(solver="anderson"), "keep it"),
        (IMConfig.explicit(), "an explicit model"),
    ],
)
def test_the_recommendation_is_for_the_models_own_setting(config, words):
    model = imkern.apply(tiny_model(layers=1, dropout=0.5), config).train()
    before = clone(model)
    assert words in imkern.diagnose(model, tiny_tokenizer(), TEXT).recommendation
    assert model.training
    assert all(map(torch.equal, model.parameters(), before.parameters()))


def test_one_layer_in_which_anderson_fails_is_told_from_the_median(case):
    report = copy.deepcopy(case[2])
    for layer, left in zip(report["layers"], (1.2, 0.1), strict=True):
        layer["chosen"]["residuals"][-1], layer["anderson"]["residuals"][-1] = 0.9, left
    assert "leave 0.65 in the median layer, and 1.2 in the worst" in recommend(report)


def test_the_command(tmp_path, capsys):
    folder, plot = save(tiny_model(dtype=torch.float32), tmp_path), tmp_path / "plot.svg"
    assert "Recommendation:" in command(capsys, "diagnose", folder, "--plot", plot)[1]
    assert "Largest stable lr" in plot.read_text()
    record = json.loads(command(capsys, "diagnose", folder, "--steps", "2", "--json")[1])
    assert len(record["layers"][1]["paper"]["residuals"]) == 3
    assert "from 1 to 256" in command(capsys, "diagnose", folder, "--rows", "999")[2]
