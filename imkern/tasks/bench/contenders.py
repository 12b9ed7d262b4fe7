"""The models that are compared. They share one set of weights."""

import copy
from contextlib import nullcontext
from dataclasses import dataclass
from typing import Any

import torch
from torch import Tensor
from transformers import PreTrainedModel

from imkern.models.families import encoder_layers
from imkern.models.patch import apply
from imkern.reference import eager_connections
from imkern.solvers.config import IMConfig

Batch = dict[str, Tensor]
Results = dict[str, list[Tensor]]


@dataclass(frozen=True)
class Settings:
    config: IMConfig
    backend: str
    recompute: bool
    rounds: int  # at least this many timed rounds of a case,
    seconds: float  # and more until this time is spent


@dataclass(frozen=True)
class Contender:
    model: PreTrainedModel
    eager: IMConfig | None = None  # to run the reference with

    def __call__(self, batch: Batch, training: bool) -> Results:
        """The last hidden state and, when training, the gradients of a fixed projection of it."""
        mask, stack = batch["attention_mask"], encoder_layers(self.model)
        connections: Any = (
            eager_connections(stack, mask, self.eager) if self.eager else nullcontext()
        )
        with connections, torch.set_grad_enabled(training):
            hidden = self.model(**batch).last_hidden_state * mask[..., None]
        results = {"outputs": [hidden.detach()]}
        if training:
            direction = torch.arange(hidden.shape[-1], device=hidden.device).cos().sign()
            loss = (hidden * direction).mean(-1).sum()
            grads = torch.autograd.grad(loss, list(self.model.parameters()), allow_unused=True)
            results["gradients"] = [grad for grad in grads if grad is not None]
        return results


def with_connections(
    model: PreTrainedModel, config: IMConfig, backend: str = "auto", *, recompute: bool = True
) -> PreTrainedModel:
    """An IM model on the same weights."""
    twin = copy.deepcopy(model, {id(weight): weight for weight in model.parameters()})
    return apply(twin, config, backend, recompute=recompute)


def make_contenders(model: PreTrainedModel, settings: Settings) -> dict[str, Contender]:
    fused = with_connections(model, settings.config, settings.backend, recompute=settings.recompute)
    return {
        "imkern": Contender(fused),
        "eager": Contender(model, settings.config),
        "stock": Contender(model),
    }
