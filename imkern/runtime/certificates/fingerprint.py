"""What ties a patch or a certificate to one model."""

import json
from collections.abc import Iterable, Mapping
from typing import Protocol

from imkern.runtime.arrays import Array
from imkern.runtime.folders import record
from imkern.runtime.folders.weights import saved_name
from imkern.runtime.storage import checksums
from imkern.runtime.storage.formats import stored

_FIRST_SETTINGS = ("layers", "steps", "solver", "lr", "step_size", "phi", "tol")


class Weighted(Protocol):
    """A live model, or a `Checkpoint`."""

    def named_parameters(self) -> Iterable[tuple[str, Array]]: ...


def fingerprints(model: Weighted, *changes: Mapping[str, Array]) -> list[str]:
    """Of all the model's weights and its IM settings: as they are, then with each of `changes`."""
    state = _checksums(model.named_parameters())
    if recorded := getattr(getattr(model, "config", None), record.KEY, None):
        settings = stored(record.read_settings(recorded))
        del settings["backward"]  # it changes no output
        first = [settings.pop(name) for name in _FIRST_SETTINGS]
        state[record.KEY] = json.dumps([*first, *sorted(settings.items())])
    return [checksums.of_json(state | _checksums(change.items())) for change in ({}, *changes)]


def _checksums(weights: Iterable[tuple[str, Array]]) -> dict[str, str]:
    return {saved_name(name): checksums.of_tensor(weight) for name, weight in weights}
