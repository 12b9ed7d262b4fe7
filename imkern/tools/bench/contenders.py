"""The models that are compared."""

import copy
from collections.abc import Callable, Sequence
from contextlib import AbstractContextManager, nullcontext
from dataclasses import dataclass
from importlib.util import find_spec
from typing import Any

import torch
from torch import Tensor
from transformers import PreTrainedModel

from imkern.on_torch.reference import eager_connections
from imkern.on_transformers.optimized import Frozen
from imkern.on_transformers.patch import apply, fuse_stock_layers
from imkern.runtime.folders.families import encoder_layers
from imkern.runtime.solvers.config import IMConfig
from imkern.tools.bench.cases import Case

Batch = dict[str, Tensor]
Results = dict[str, list[Tensor]]


@dataclass(frozen=True)
class BenchOptions:
    config: IMConfig
    backend: str
    recompute: bool | None
    rounds: int  # at least this many timed rounds of a case,
    seconds: float  # and more until this time is spent
    precision: str | None = None  # of inference


@dataclass(frozen=True)
class Contender:
    model: PreTrainedModel | None  # None if it does not train
    eager: IMConfig | None = None  # to run the reference with
    served: Callable[..., Any] | None = None  # for inference, in place of the model

    def __call__(self, batch: Batch, training: bool) -> Results:
        """The last hidden state and, when training, the gradients of a fixed projection of it."""
        mask, model = batch["attention_mask"], self.model
        run = model if training else self.served or model
        assert run is not None
        connections: AbstractContextManager[object] = nullcontext()
        if model and self.eager:
            connections = eager_connections(encoder_layers(model), mask, self.eager)
        with connections, torch.set_grad_enabled(training):
            hidden = run(**batch)[0] * mask[..., None]
        results = {"outputs": [hidden.detach()]}
        if model and training:
            direction = torch.arange(hidden.shape[-1], device=hidden.device).cos().sign()
            loss = (hidden * direction).mean(-1).sum()
            grads = torch.autograd.grad(loss, list(model.parameters()), allow_unused=True)
            results["gradients"] = [grad for grad in grads if grad is not None]
        return results


def with_connections(
    model: PreTrainedModel,
    config: IMConfig,
    backend: str = "auto",
    *,
    recompute: bool | None = None,
) -> PreTrainedModel:
    """An IM model on the same weights."""
    same = copy.deepcopy(model, {id(weight): weight for weight in model.parameters()})
    return apply(same, config, backend, recompute=recompute)


def _limits(cases: Sequence[Case]) -> tuple[int, int] | None:
    """The largest batch and length of inference."""
    shapes = [case.batch["attention_mask"].shape for case in cases if not case.workload.training]
    return (max(s[0] for s in shapes), max(s[1] for s in shapes)) if shapes else None


def connected(
    model: PreTrainedModel, settings: BenchOptions, cases: Sequence[Case]
) -> dict[str, Contender]:
    """imkern, as `optimize` serves and as `imkern train` trains, and eager autograd."""
    fused = with_connections(model, settings.config, settings.backend, recompute=settings.recompute)
    limits = _limits(cases)
    served = limits and Frozen(fused, settings.precision, settings.backend, limits)
    fuse_stock_layers(fused, settings.backend)
    return {"imkern": Contender(fused, served=served), "eager": Contender(model, settings.config)}


def stock(
    model: PreTrainedModel, settings: BenchOptions, cases: Sequence[Case]
) -> dict[str, Contender]:
    """The model with no IM connections: in transformers, in imkern, and in onnxruntime."""
    found, precision, limits = {}, settings.precision, _limits(cases)
    if settings.config.steps:  # or else these two are eager and imkern
        found["stock"] = Contender(model)
        if limits:
            frozen = Frozen(model, precision, settings.backend, limits)
            found["stock, imkern"] = Contender(None, served=frozen)
    # Its CPU provider has no 16-bit products.
    covered = (
        model.device.type == "cpu"
        and model.dtype == torch.float32
        and precision not in ("bf16", "int16")
    )
    if limits and covered and find_spec("onnx") and find_spec("onnxruntime"):
        from imkern.tools.bench import onnx_rival

        served = onnx_rival.served(model, list(cases[0].batch), int8=precision == "int8")
        found["stock, onnxruntime"] = Contender(None, served=served)
    return found
