"""The models that are compared. They share one set of weights."""

import copy
from collections.abc import Callable
from contextlib import nullcontext
from dataclasses import dataclass
from functools import partial
from typing import Any

import torch
from torch import Tensor, nn
from transformers import PreTrainedModel

from imkern.models.families import encoder_layers
from imkern.models.optimized import optimize
from imkern.models.patch import apply, fuse_stock_layers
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
    fused: bool = False

    def ready_for(self, batch: Batch, training: bool) -> Callable[[], Results]:
        """Our inference goes through `optimize`, which captures its graphs now."""
        if training or not self.fused:
            return partial(self, batch, training)
        size, length = batch["attention_mask"].shape
        return partial(self, batch, False, optimize(self.model, max_batch=size, max_length=length))

    def __call__(self, batch: Batch, training: bool, served: nn.Module | None = None) -> Results:
        """The last hidden state and, when training, the gradients of a fixed projection of it."""
        mask, stack = batch["attention_mask"], encoder_layers(self.model)
        connections: Any = (
            eager_connections(stack, mask, self.eager) if self.eager else nullcontext()
        )
        with connections, torch.set_grad_enabled(training):
            hidden = (served or self.model)(**batch).last_hidden_state * mask[..., None]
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
    same = copy.deepcopy(model, {id(weight): weight for weight in model.parameters()})
    return apply(same, config, backend, recompute=recompute)


def make_contenders(model: PreTrainedModel, settings: Settings) -> dict[str, Contender]:
    fused = with_connections(model, settings.config, settings.backend, recompute=settings.recompute)
    fuse_stock_layers(fused, settings.backend)  # as `imkern train` does
    return {
        "imkern": Contender(fused, fused=True),
        "eager": Contender(model, settings.config),
        "stock": Contender(model),
    }
