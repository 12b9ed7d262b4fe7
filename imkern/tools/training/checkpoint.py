"""A run's state in one safetensors file, so that resuming loads no pickle."""

import json
from collections.abc import Mapping
from dataclasses import asdict, dataclass, field
from pathlib import Path

import torch
from safetensors import SafetensorError, safe_open
from safetensors.torch import save_file
from torch import Tensor, nn

from imkern.errors import ImkernError
from imkern.runtime.storage import checksums
from imkern.runtime.storage.files import staged
from imkern.runtime.storage.formats import check_format

FORMAT = 2  # format 1 has no checksum, and does not identify the base model


@dataclass
class Progress:
    """How far a run has come. Each list has an entry for every step that was taken."""

    losses: list[float] = field(default_factory=list)
    gradient_norms: list[float] = field(default_factory=list)
    seconds: float = 0.0
    base: str | None = None  # the checksum of the model that the run began from


def _checksum(tensors: Mapping[str, Tensor], steps: str) -> str:
    return checksums.of_json([{key: checksums.of_tensor(t) for key, t in tensors.items()}, steps])


def save(
    path: Path, model: nn.Module, optimizer: torch.optim.Optimizer, progress: Progress
) -> None:
    tensors = {}
    for name, weight in model.named_parameters():
        for part, tensor in {"weight": weight, **optimizer.state.get(weight, {})}.items():
            tensors[f"{part}/{name}"] = tensor.detach().cpu().contiguous()
    steps = json.dumps(asdict(progress))
    metadata = {"format": str(FORMAT), "history": steps, "checksum": _checksum(tensors, steps)}
    with staged(path) as draft:
        save_file(tensors, draft, metadata)


def restore(path: Path, model: nn.Module, optimizer: torch.optim.Optimizer, base: str) -> Progress:
    tensors, progress = _read(path)
    weights = dict(model.named_parameters())
    found = {key: tensor.shape for key, tensor in tensors.items() if key.startswith("weight/")}
    needed = {f"weight/{name}": weight.shape for name, weight in weights.items()}
    if progress.base not in (None, base) or found != needed:
        raise ImkernError(f"{path} is of a run from another base model. Delete it to start again.")
    for key, tensor in tensors.items():
        part, name = key.split("/", 1)
        if part == "weight":
            weights[name].detach().copy_(tensor)
        else:
            optimizer.state[weights[name]][part] = tensor.to(weights[name].device, copy=True)
    return progress


def _read(path: Path) -> tuple[dict[str, Tensor], Progress]:
    def damaged(why: object) -> ImkernError:
        return ImkernError(f"{path} is damaged ({why}). Delete it to start again.")

    try:
        with safe_open(path, "pt") as file:
            metadata = file.metadata() or {}
            tensors = {key: file.get_tensor(key) for key in file.keys()}  # noqa: SIM118
        version, steps = int(metadata["format"]), metadata["history"]
        recorded = json.loads(steps)
    except (SafetensorError, KeyError, ValueError) as error:
        raise damaged(error) from error
    checked = check_format(version, FORMAT, path) > 1 or "checksum" in metadata
    if checked and metadata.get("checksum") != _checksum(tensors, steps):
        raise damaged("its checksum differs")
    return tensors, Progress(**recorded)
