"""A run's state in one safetensors file. Trainer's own checkpoints hold pickles."""

import json
from dataclasses import asdict, dataclass, field
from pathlib import Path

import torch
from safetensors import SafetensorError, safe_open
from safetensors.torch import save_file
from torch import nn

from imkern.files import staged
from imkern.formats import check_format

FORMAT = 1


@dataclass
class History:
    """One entry for each step that was taken."""

    losses: list[float] = field(default_factory=list)
    gradient_norms: list[float] = field(default_factory=list)
    seconds: float = 0.0


def save(path: Path, model: nn.Module, optimizer: torch.optim.Optimizer, history: History) -> None:
    tensors = {}
    for name, weight in model.named_parameters():
        for part, tensor in {"weight": weight, **optimizer.state.get(weight, {})}.items():
            tensors[f"{part}/{name}"] = tensor.detach().contiguous()
    with staged(path) as draft:
        save_file(tensors, draft, {"format": str(FORMAT), "history": json.dumps(asdict(history))})


def restore(path: Path, model: nn.Module, optimizer: torch.optim.Optimizer) -> History:
    weights = dict(model.named_parameters())
    try:
        with safe_open(path, "pt") as file:
            metadata = file.metadata() or {}
            check_format(int(metadata.get("format", 0)), FORMAT, path)
            for key in file.keys():  # noqa: SIM118
                part, name = key.split("/", 1)
                tensor = file.get_tensor(key).to(weights[name].device, copy=True)
                if part == "weight":
                    weights[name].data.copy_(tensor)
                else:
                    optimizer.state[weights[name]][part] = tensor
    except SafetensorError as error:
        raise ValueError(f"{path} is damaged ({error}). Delete it to start again.") from error
    return History(**json.loads(metadata["history"]))
