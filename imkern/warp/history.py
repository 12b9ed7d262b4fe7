"""The repairs that a model has had, so that the next one keeps their rows."""

from pathlib import Path
from typing import TYPE_CHECKING, Any

from torch import nn
from transformers import PreTrainedModel

from imkern.models.copies import uncompiled
from imkern.warp.certify.certificate import FILE, PATCH_FILE, Certificate, read_certificate
from imkern.warp.fingerprint import fingerprints

if TYPE_CHECKING:
    from imkern.warp.patch import Patch

_KEY = "imkern_repairs"


class _History(list[tuple[str, "Patch | None"]]):
    """Each patch, with the fingerprint after it. It follows a copy, but no text is pickled."""

    def __deepcopy__(self, memo: object) -> "_History":
        return _History(self)

    def __reduce__(self) -> tuple[Any, ...]:
        return list, ([(fingerprint, None) for fingerprint, _ in self],)


def _history(model: nn.Module) -> _History:
    return _History(vars(uncompiled(model)).get(_KEY, ()))


def remember(model: nn.Module, patch: "Patch") -> None:
    vars(uncompiled(model))[_KEY] = _History(
        [*_history(model), (patch.repaired_fingerprint, patch)]
    )


def applied(model: nn.Module) -> list["Patch"]:
    """In this process, oldest first."""
    return [patch for _, patch in _history(model) if patch]


def forget(model: nn.Module, fingerprint: str) -> None:
    """Undoes the last `remember`, if that was of this fingerprint."""
    if (history := _history(model)) and history[-1][0] == fingerprint:
        vars(uncompiled(model))[_KEY] = _History(history[:-1])


def earlier_certificate(model: PreTrainedModel) -> tuple[Certificate | None, list[str]]:
    """The one for the model's present weights, or else a notice if it was ever repaired."""
    known = [(after, patch and patch._certificate) for after, patch in _history(model)]
    patched = False
    if model.name_or_path:
        folder = Path(model.name_or_path)
        if (folder / FILE).is_file():
            saved = read_certificate(folder)
            known.insert(0, (saved["fingerprint"], saved))
        else:
            patched = (folder / PATCH_FILE).is_file()
    if not (known or patched):
        return None, []
    (now,) = fingerprints(model)
    matching = [certificate for fingerprint, certificate in known if fingerprint == now]
    if certified := [certificate for certificate in matching if certificate]:
        return certified[-1], []
    reason = "the weights or their dtype have changed"
    if matching or not known:
        reason = f"its patch came without a readable {FILE}"
    return None, [
        f"An earlier repair's rows are not guarded, since {reason}. Give them as remain rows."
    ]
