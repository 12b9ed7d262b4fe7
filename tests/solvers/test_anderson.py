"""Anderson's solution and its implicit gradient, judged at convergence."""

from dataclasses import replace

import pytest
import torch

import imkern
from imkern import IMConfig
from imkern.runtime.blocks import PostNorm
from tests.engine.test_ops import arguments
from tests.judging import assert_exact
from tests.support import batch_of, clone, outputs_and_gradients, reference, tiny_model


def relative_residuals(stock, x, h):
    return (h - x - (stock(h) - h)).norm(dim=(1, 2)) / h.norm(dim=(1, 2))


def test_each_sequence_stops_at_the_tolerance_on_its_own(backend):
    model, config = tiny_model().to(backend.device), IMConfig(solver="anderson", steps=9, tol=0.02)
    layer = imkern.apply(clone(model), config, backend.name).encoder.layer[0]
    x = torch.randn(2, 2, 24, dtype=torch.float64, device=backend.device)
    x[1] *= 30  # nearer to its solution from the start
    h = layer(x)
    residuals = relative_residuals(model.encoder.layer[0], x, h)
    assert (residuals <= config.tol).all()
    endless = imkern.IMConnection(model.encoder.layer[0], replace(config, tol=None))(x)
    assert not any(map(torch.allclose, h, endless))
    assert_exact({"h": h}, {"h": imkern.IMConnection(model.encoder.layer[0], config)(x)})
    assert_exact({"h": h[1:]}, {"h": layer(x[1:])})


@pytest.mark.parametrize("name", ["torch", "cpu"])
def test_on_the_cpu_the_loop_ends_when_all_have_stopped(name, monkeypatch):
    passes, forward = [], PostNorm.forward
    monkeypatch.setattr(PostNorm, "forward", lambda *a, **k: passes.append(1) or forward(*a, **k))
    config = IMConfig(solver="anderson", steps=1000, tol=1e-3, step_size=0.3)
    imkern.apply(tiny_model(layers=1), config, name)(**batch_of(5, 2))
    assert 2 < len(passes) < 20


def test_the_implicit_gradient_passes_gradcheck(backend):
    if backend.interpreted:
        pytest.skip("too many steps for the interpreter: test_gradients.py compares its gradients")
    call, x, weights = arguments(backend, solver="anderson", steps=200, tol=1e-13, step_size=0.2)
    assert torch.autograd.gradcheck(call, (x, *weights), fast_mode=True)


def test_at_convergence_it_equals_unrolled_descent():
    model, batch = tiny_model(layers=1), batch_of(4, 2)
    config = IMConfig(solver="anderson", steps=100, tol=1e-14, step_size=0.05)
    descent = IMConfig(solver="gradient", lr=0.45, steps=40, step_size=0.05)
    got = outputs_and_gradients(imkern.apply(clone(model), config), batch)
    assert_exact(got, reference(model, batch, descent))


def test_steps_past_convergence_and_zero_cotangents_stay_finite(backend):
    steps = 7 if backend.interpreted else 60
    call, x, weights = arguments(
        backend, torch.float32, solver="anderson", steps=steps, step_size=1e-3
    )
    h = call(x, *weights)
    assert h.isfinite().all()
    assert not any(g.any() for g in torch.autograd.grad(h, [x, *weights], torch.zeros_like(h)))
