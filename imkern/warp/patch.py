"""A repair as a file: the weights that it changed, before and after."""

import hashlib
import json
import os
from collections.abc import Mapping
from dataclasses import dataclass
from pathlib import Path
from typing import Self, TypeVar

import torch
from safetensors import SafetensorError, safe_open
from safetensors.torch import save_file
from torch import Tensor, nn

from imkern.files import staged
from imkern.formats import check_format
from imkern.models import record

FORMAT = 1
Model = TypeVar("Model", bound=nn.Module)


def _digest(tensor: Tensor) -> str:
    data = tensor.detach().cpu().contiguous().reshape(-1).view(torch.uint8).numpy()
    return f"{tensor.dtype}{list(tensor.shape)}{hashlib.sha256(data.data).hexdigest()}"


def fingerprints(model: nn.Module, *changes: Mapping[str, Tensor]) -> list[str]:
    """Of all the model's weights and its IM settings: as they are, then with each of `changes`."""
    digests = {name: _digest(weight) for name, weight in model.named_parameters()}
    settings = getattr(getattr(model, "config", None), record.KEY, None)
    if settings:  # named one by one, so that a setting added later changes no fingerprint
        kept = ("layers", "steps", "solver", "lr", "step_size", "phi", "tol")
        digests[record.KEY] = json.dumps([settings[name] for name in kept])
    states = [digests, *(digests | {n: _digest(t) for n, t in one.items()} for one in changes)]
    return [hashlib.sha256(json.dumps(s, sort_keys=True).encode()).hexdigest() for s in states]


@dataclass(frozen=True, eq=False, repr=False)
class Patch:
    """What a repair changed. It applies only to the weights that it was made for."""

    _before: Mapping[str, Tensor]
    _after: Mapping[str, Tensor]
    base_fingerprint: str
    repaired_fingerprint: str

    def __repr__(self) -> str:
        return f"Patch({', '.join(self._after)}; for weights {self.base_fingerprint[:12]})"

    def apply(self, model: Model) -> Model:
        """Change the model in place, and return it. If this raises, the model is as it was."""
        ends = self.base_fingerprint, self.repaired_fingerprint
        return _move(model, self._after, *ends, "has this patch already")

    def revert(self, model: Model) -> Model:
        """Undo `apply`, bit for bit."""
        ends = self.repaired_fingerprint, self.base_fingerprint
        return _move(model, self._before, *ends, "does not have this patch")

    def save(self, path: str | os.PathLike[str]) -> None:
        """As one safetensors file."""
        sides = {"before": self._before, "after": self._after}
        tensors = {f"{side}/{name}": t for side, of in sides.items() for name, t in of.items()}
        metadata = {
            "imkern_patch": str(FORMAT),
            "base": self.base_fingerprint,
            "repaired": self.repaired_fingerprint,
        }
        with staged(Path(path)) as draft:
            save_file(tensors, draft, metadata)

    @classmethod
    def load(cls, path: str | os.PathLike[str]) -> Self:
        """From its file, or from the folder of a repaired model."""
        path = Path(path, FILE) if os.path.isdir(path) else Path(path)
        sides: dict[str, dict[str, Tensor]] = {"before": {}, "after": {}}
        try:
            with safe_open(path, "pt") as file:
                metadata = file.metadata() or {}
                check_format(int(metadata["imkern_patch"]), FORMAT, path)
                for key in file.keys():  # noqa: SIM118
                    side, _, name = key.partition("/")
                    sides[side][name] = file.get_tensor(key).clone()
            return cls(sides["before"], sides["after"], metadata["base"], metadata["repaired"])
        except (SafetensorError, KeyError) as error:
            raise ValueError(
                f"{path} is not a patch of imkern's, or is damaged: {error}"
            ) from error


FILE = "patch.safetensors"


def make_patch(model: nn.Module, weights: Mapping[str, Tensor]) -> Patch:
    """From the model as it is to the model with `weights`."""
    before, after = {}, {}
    for name, weight in weights.items():
        if not torch.equal(old := model.get_parameter(name), weight):
            before[name], after[name] = (
                t.detach().to("cpu", memory_format=torch.contiguous_format, copy=True)
                for t in (old, weight)
            )
    return Patch(before, after, *fingerprints(model, after))


def _move(model: Model, tensors: Mapping[str, Tensor], start: str, end: str, there: str) -> Model:
    now, then = fingerprints(model, tensors)
    if now == end != start:
        raise ValueError(f"This model {there}.")
    if now != start:
        raise ValueError(
            f"This patch is for other weights: it needs the fingerprint {start[:12]}, and the "
            f"model's is {now[:12]}. A change of dtype or of IM settings counts, and patches apply "
            "in the order in which they were made."
        )
    if then != end:
        raise ValueError("This patch is damaged: it does not give the weights that it records.")
    write_weights(model, tensors)
    return model


@torch.no_grad()
def write_weights(model: nn.Module, tensors: Mapping[str, Tensor]) -> None:
    """All of them or, if Ctrl-C comes between two, none."""
    old = {name: model.get_parameter(name).clone() for name in tensors}
    try:
        for name, tensor in tensors.items():
            model.get_parameter(name).copy_(tensor)
    except BaseException:
        for name, tensor in old.items():
            model.get_parameter(name).copy_(tensor)
        raise
