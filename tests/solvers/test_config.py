from dataclasses import astuple, replace

import numpy as np
import pytest

from imkern import IMConfig


def test_defaults_and_presets():
    assert astuple(IMConfig()) == (None, 5, "anderson", 0.005, 1.0, "increment", "unrolled", None)
    assert IMConfig.paper() == IMConfig(solver="gradient", lr=0.1, phi="layer")
    assert IMConfig.equation9() == IMConfig(solver="gradient", lr=0.1, phi="layer", step_size=0.1)
    assert IMConfig.explicit() == IMConfig(solver="polyak", phi="layer", steps=0)
    assert IMConfig.equation9(step_size=0.5, steps=2) == IMConfig.paper(step_size=0.5, steps=2)


def test_equal_settings_are_equal_however_they_were_typed():
    typed = IMConfig(layers=np.array([2, 1]), steps=np.int64(3), solver="polyak", lr=1)
    assert typed == IMConfig(layers=range(1, 3), steps=3, solver="polyak", lr=1.0)
    assert repr(typed) == repr(IMConfig(layers=[1, 2], steps=3, solver="polyak", lr=1.0))


@pytest.mark.parametrize(
    ("name", "values"),
    [
        ("layers", [[], [-1], [0, 0], [1.5], 3, "01", [True]]),
        ("steps", [-1, 2.5, "5", True, None, 1001]),
        ("solver", ["newton", None]),
        ("lr", [0, -0.1, float("nan"), float("inf"), "0.1"]),
        ("step_size", [0, None]),
        ("phi", ["Layer"]),
        ("backward", ["exact"]),
        ("tol", [0]),
    ],
)
def test_a_bad_setting_is_named(name, values):
    for value in values:
        with pytest.raises(ValueError, match=f"^{name}="):
            IMConfig(**{name: value})


@pytest.mark.parametrize(
    "given", [{"lr": 0.1}, {"lr": 0.005}, {"solver": "polyak", "tol": 1e-3}], ids=str
)
def test_a_setting_that_the_solver_would_ignore_is_refused(given):
    for make in IMConfig, IMConfig.recipe, lambda **fields: replace(IMConfig(), **fields):
        with pytest.raises(ValueError, match="has no effect"):
            make(**given)


def test_an_lr_that_nobody_gave_is_not_refused():
    kept = IMConfig.restored(vars(IMConfig()) | {"lr": 0.1}, "it")
    assert replace(kept, steps=2).lr == IMConfig.paper(solver="anderson").lr == 0.1
    assert replace(IMConfig(solver="polyak"), solver="anderson") == IMConfig()
