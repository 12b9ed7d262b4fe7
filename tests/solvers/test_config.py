import numpy as np
import pytest

from imkern import IMConfig


def test_defaults_and_presets():
    assert IMConfig() == IMConfig(None, 5, "polyak", 0.005, 1.0, "increment", "unrolled", None)
    assert IMConfig.paper() == IMConfig(solver="gradient", lr=0.1, phi="layer")
    assert IMConfig.equation9() == IMConfig(solver="gradient", lr=0.1, phi="layer", step_size=0.1)
    assert IMConfig.explicit() == IMConfig(phi="layer", steps=0)
    assert IMConfig.equation9(step_size=0.5, steps=2) == IMConfig.paper(step_size=0.5, steps=2)


def test_equal_settings_are_equal_however_they_were_typed():
    typed = IMConfig(layers=np.array([2, 1]), steps=np.int64(3), lr=1)
    assert typed == IMConfig(layers=range(1, 3), steps=3, lr=1.0)
    assert repr(typed) == repr(IMConfig(layers=[1, 2], steps=3, lr=1.0))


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
        ("tol", [1e-3]),
    ],
)
def test_a_bad_setting_is_named(name, values):
    for value in values:
        with pytest.raises(ValueError, match=f"^{name}="):
            IMConfig(**{name: value})
