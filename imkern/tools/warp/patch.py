"""A repair as a file: the weights that it changed, before and after."""

import os
from collections.abc import Mapping, Sequence
from contextlib import nullcontext, suppress
from dataclasses import dataclass, replace
from pathlib import Path
from typing import TypeVar

import torch
from safetensors import SafetensorError, safe_open
from safetensors.torch import save_file
from torch import Tensor, nn

from imkern.errors import ImkernError
from imkern.on_transformers.copies import saved_parameters, uncompiled
from imkern.runtime.certificates.certificate import Certificate, read_certificate
from imkern.runtime.certificates.fingerprint import fingerprints
from imkern.runtime.certificates.stored import with_rows
from imkern.runtime.folders.folder import PATCH
from imkern.runtime.storage.evidence import Place, evidence_of
from imkern.runtime.storage.files import staged
from imkern.runtime.storage.formats import check_format
from imkern.tools.warp.forgotten import Forgotten
from imkern.tools.warp.reports.record import Record, of_role, read_report

FORMAT = 1
Model = TypeVar("Model", bound=nn.Module)
_APPLIED = "imkern_repairs"  # the attribute in which a model keeps its patches


@dataclass(frozen=True, eq=False, repr=False)
class Patch:
    """What a repair changed. It applies only to the weights that it was made for."""

    _before: Mapping[str, Tensor]
    _after: Mapping[str, Tensor]
    base_fingerprint: str
    repaired_fingerprint: str
    _certificate: Certificate | None = None
    _report: Record | None = None
    _forgotten: Forgotten | None = None  # the rows that its repair took out of the earlier records

    @property
    def _inherits(self) -> bool:
        """Whether its report says that it guards rows of an earlier repair."""
        return bool(self._report and of_role(self._report, "inherited"))

    def __repr__(self) -> str:
        return f"Patch({', '.join(self._after)}; for weights {self.base_fingerprint[:12]})"

    def apply(self, model: Model) -> Model:
        """Change the model in place, and return it. If this raises, the model is as it was."""
        check_patch(self, model, applied=False)
        write_patch(self, model)
        return model

    def revert(self, model: Model) -> Model:
        """Undo `apply`, bit for bit."""
        check_patch(self, model, applied=True)
        write_weights(model, self._before)
        if (known := applied_patches(model)) and known[-1][0] == self.repaired_fingerprint:
            vars(uncompiled(model))[_APPLIED] = _AppliedPatches(known[:-1])
        return model

    def save(self, path: str | os.PathLike[str]) -> None:
        """As one safetensors file, which holds no rows."""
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
    def load(cls, path: str | os.PathLike[str], *, evidence: Place = None) -> "Patch":
        """From its file, or from the folder of a repaired model.

        A repair after `apply` guards its rows, if its certificate lies beside it and the evidence
        is at hand. `evidence` names that folder, if it is not beside the model's.
        """
        path = Path(path, PATCH) if os.path.isdir(path) else Path(path)
        patch, folder = read_patch(path), path.parent
        certificate = report = None
        # A patch works without its certificate and report. A later repair says if rows are missing.
        with nullcontext() if evidence else suppress(OSError, ImkernError):
            if (found := read_certificate(folder))["fingerprint"] == patch.repaired_fingerprint:
                certificate = found
                certificate = with_rows(found, folder, evidence)
        with suppress(OSError, ImkernError):
            if certificate and "rows" in certificate:
                report = read_report(folder if "rows" in found else evidence_of(folder, evidence))
        return replace(patch, _certificate=certificate, _report=report)


class _AppliedPatches(list[tuple[str, Patch | None]]):
    """A copy of the model shares them. A pickle keeps only the fingerprints, and so no text."""

    def __deepcopy__(self, memo: object) -> "_AppliedPatches":
        return _AppliedPatches(self)

    def __reduce__(self) -> tuple[object, ...]:
        return list, ([(fingerprint, None) for fingerprint, _ in self],)


def applied_patches(model: nn.Module) -> list[tuple[str, Patch | None]]:
    """The patches that this object was given, oldest first, each with the fingerprint after it."""
    return list(vars(uncompiled(model)).get(_APPLIED, ()))


def leading_to(fingerprint: str, patches: Sequence[Patch]) -> list[Patch]:
    """The chain of those that gave these weights, without the rows that a later one forgot."""
    chain: list[Patch] = []
    for patch in reversed(patches):
        if patch.repaired_fingerprint == (chain[0].base_fingerprint if chain else fingerprint):
            for later in chain:
                patch = forgetting(patch, later._forgotten)
            chain.insert(0, patch)
    return chain


def forgetting(patch: Patch, rows: Forgotten | None) -> Patch:
    if rows is None:
        return patch
    certificate = patch._certificate and rows.from_certificate(patch._certificate)
    report = patch._report and rows.from_report(patch._report)
    return replace(patch, _certificate=certificate, _report=report)


def read_patch(path: Path) -> Patch:
    """Reads only the file, without the certificate and the report."""
    sides: dict[str, dict[str, Tensor]] = {"before": {}, "after": {}}
    try:
        with safe_open(path, "pt") as file:
            metadata = file.metadata() or {}
            version = metadata["imkern_patch"]
            check_format(int(version) if version.isdecimal() else version, FORMAT, path)
            for key in file.keys():  # noqa: SIM118
                side, _, name = key.partition("/")
                sides[side][name] = file.get_tensor(key).clone()
        return Patch(sides["before"], sides["after"], metadata["base"], metadata["repaired"])
    except (SafetensorError, KeyError) as error:
        raise ImkernError(f"{path} is not a patch of imkern's, or is damaged: {error}") from error


def make_patch(model: nn.Module, weights: Mapping[str, Tensor]) -> Patch:
    """The patch that would give the model these weights."""
    before, after, present = {}, {}, saved_parameters(model)
    for name, weight in weights.items():
        if not torch.equal(old := present[name], weight):
            before[name], after[name] = (
                t.detach().to("cpu", memory_format=torch.contiguous_format, copy=True)
                for t in (old, weight)
            )
    base, repaired = fingerprints(model, after)
    return Patch(before, after, base, repaired)


def check_patch(patch: Patch, model: nn.Module, *, applied: bool) -> None:
    """Raises unless the model is on that side of the patch, and would come to its other side."""
    sides = (patch._before, patch.base_fingerprint), (patch._after, patch.repaired_fingerprint)
    (old, start), (new, end) = reversed(sides) if applied else sides
    now, *given = fingerprints(model, old, new)
    if now == end != start:
        state = "does not have this patch" if applied else "has this patch already"
        raise ImkernError(f"This model {state}.")
    if now != start:
        raise ImkernError(
            f"This patch is for other weights: it needs the fingerprint {start[:12]}, and the "
            f"model's is {now[:12]}. A change of dtype or of IM settings counts, and patches apply "
            "in the order in which they were made."
        )
    if given != [start, end] or old.keys() != new.keys():
        raise ImkernError("This patch is damaged: it does not give the weights that it records.")


def write_patch(patch: Patch, model: nn.Module) -> None:
    """`apply` without its checks."""
    write_weights(model, patch._after)
    known = [*applied_patches(model), (patch.repaired_fingerprint, patch)]
    vars(uncompiled(model))[_APPLIED] = _AppliedPatches(known)


@torch.inference_mode()  # the only mode that may write a weight that was made in it
def write_weights(model: nn.Module, tensors: Mapping[str, Tensor]) -> None:
    """Writes all the tensors, or none of them if Ctrl-C interrupts it."""
    weights = saved_parameters(model)
    old = {name: weights[name].clone() for name in tensors}
    try:
        for name, tensor in tensors.items():
            weights[name].copy_(tensor)
    except BaseException:
        for name, tensor in old.items():
            weights[name].copy_(tensor)
        raise
