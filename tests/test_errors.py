"""What the command line makes of an error."""

import pytest
import torch

from imkern import ImkernError, cli
from imkern.errors import UnavailableError
from imkern.tools.bench.agreement import DisagreementError
from imkern.tools.training.loop import DivergedError
from tests.support import command


def doctor_raises(kind, monkeypatch):
    def run(args):
        raise kind("the cause")

    monkeypatch.setattr(cli.doctor, "run", run)


@pytest.mark.parametrize(
    "kind",
    [
        ImkernError,
        OSError,
        UnavailableError,
        DivergedError,
        DisagreementError,
        torch.OutOfMemoryError,
    ],
)
def test_an_expected_error_is_one_line(kind, monkeypatch, capsys):
    doctor_raises(kind, monkeypatch)
    assert command(capsys, "doctor") == (1, "", "imkern: the cause\n")


@pytest.mark.parametrize(
    "kind", [ValueError, UnicodeError, RuntimeError, NotImplementedError, torch.linalg.LinAlgError]
)
def test_an_unexpected_error_keeps_its_traceback(kind, monkeypatch):
    doctor_raises(kind, monkeypatch)
    with pytest.raises(kind, match="the cause"):
        cli.main(["doctor"])


@pytest.mark.parametrize(("device", "message"), [("gpu", "is not a device"), ("ipu", "is no ipu")])
def test_a_wrong_device_is_expected(device, message, capsys, tmp_path):
    status, _, said = command(capsys, "predict", tmp_path, "--device", device)
    assert (status, message in said) == (1, True)
