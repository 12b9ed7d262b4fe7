"""`optimize`, and the three ways in which it serves a model."""

import copy
import warnings
from functools import partial
from typing import Any

import torch
from torch import Tensor, nn
from transformers import PreTrainedModel

from imkern.errors import ImkernError, warn_slower
from imkern.on_torch.engine.live import LiveGraphs, projects_positions, run_live
from imkern.on_transformers import calls, lora
from imkern.on_transformers.copies import left_out, saved_parameters, shared_copy, uncompiled
from imkern.on_transformers.holders import is_pipeline, is_sentence_transformer, models_in
from imkern.on_transformers.modules import named_backend, read_spec, warn_of_autocast
from imkern.on_transformers.padding import PaddingCheck
from imkern.on_transformers.stand_in import Optimized
from imkern.on_transformers.stored_layers import AbsentLayers, StoredLayers, stack_of
from imkern.on_transformers.variants import variant_of
from imkern.runtime import backends
from imkern.runtime.engine import check_precision
from imkern.runtime.engine.frozen import Engine
from imkern.runtime.engine.request import Request
from imkern.runtime.folders.families import (
    UnfusableError,
    check_model,
    position_limit,
    served_family,
)


def optimize(
    model: Any,
    *,
    max_batch: int = 32,
    max_length: int | None = None,
    frozen: bool = False,
    precision: str | None = None,
    backend: str | None = None,
) -> Any:
    """Return a stand-in for serving, which is called, saved and pickled as `model` is.

    It takes no gradients, and any number of threads may call it. Unless it is `frozen`, it reads
    the model's own weights, so it follows later changes to them.

    Args:
        model: In eval mode, on its final device and dtype, with IM connections or without. One
            that the kernels do not cover is served as it is, with a warning. For a
            `SentenceTransformer`, a `CrossEncoder` or a pipeline, the result is one too.
        max_batch: On a GPU, requests of up to this many texts replay a CUDA graph. Each graph is
            captured at the first request of its size. A larger request runs without one.
        max_length: Likewise, for a text's tokens. By default, all the model's positions.
        frozen: Take a snapshot, which is faster. The model can be dropped afterwards.
        precision: Of the encoder's products: "fp32", "bf16", "int8", on a CPU "int16", or on a
            GPU "fp16". It implies `frozen`. By default, the model's own. Fewer bits change a few
            predictions.
        backend: As in `apply`. By default, the one that `apply` was given.
    """
    backends.check_name(backend or "auto")
    check_precision(precision)
    model, frozen = uncompiled(model), frozen or precision is not None
    again = partial(
        optimize,
        max_batch=max_batch,
        max_length=max_length,
        frozen=frozen,
        precision=precision,
        backend=backend,
    )
    if is_pipeline(model):
        pipeline = copy.copy(model)
        pipeline.model = again(model.model)
        return pipeline
    if is_sentence_transformer(model):
        return _with_optimized_parts(model, again, frozen)
    model = model.whole_model() if isinstance(model, Optimized) else model
    check_model(model)
    limit = position_limit(model)
    limits = max_batch, limit if max_length is None else max_length
    for name, value, most in zip(("max_batch", "max_length"), limits, (65536, limit), strict=True):
        if isinstance(value, bool) or not isinstance(value, int) or not 1 <= value <= most:
            raise ImkernError(f"{name}={value!r} must be a whole number from 1 to {most}.")
    _check_eval(model)
    if frozen and (lacking := [part for part in left_out(model) if "torch.compile" not in part]):
        warnings.warn(
            f"A snapshot computes what the saved model would, without {', '.join(lacking)}.",
            RuntimeWarning,
            stacklevel=2,
        )
    served = _served(model, frozen, precision, backend or named_backend(model), limits)
    layers = StoredLayers(model) if isinstance(served, Frozen) else None
    return variant_of(Optimized, type(model))(served, again, layers)


def _served(
    model: PreTrainedModel,
    frozen: bool,
    precision: str | None,
    backend: str,
    limits: tuple[int, int],
) -> "Served":
    try:
        return Frozen(model, precision, backend, limits) if frozen else Live(model, backend, limits)
    except UnfusableError as error:
        if precision or backend != "auto":
            raise ImkernError(f"optimize cannot fuse this model: {error}.") from error
        warn_slower(f"optimize cannot fuse this model, and calls it as it is: {error}")
        return Served(copy.deepcopy(shared_copy(model)) if frozen else model)


def _check_eval(model: nn.Module) -> None:
    if model.training:
        raise ImkernError(
            "optimize is for inference, and the model is in training mode. Call eval()."
        )


def _with_optimized_parts(holder: nn.Module, optimized: partial[Any], frozen: bool) -> nn.Module:
    """A copy, in which each transformers model is optimized."""
    models = models_in(holder)
    memo = {} if frozen else {id(weight): weight for weight in holder.parameters()}
    result = copy.deepcopy(holder, memo | {id(model): optimized(model) for model in models})
    originals = {id(module) for model in models for module in model.modules()}
    for module in result.modules():
        if id(module) not in originals and "_original_forward" in vars(module):
            warn_of_autocast()
            del vars(module)["_original_forward"], vars(module)["forward"]
    return result.eval()


class Served(nn.Module):
    """A model for serving. This base class calls the model itself, with no kernels."""

    def __init__(self, model: PreTrainedModel) -> None:
        super().__init__()
        self.model, self.training, self._limit = model, False, position_limit(model)
        self._padding = PaddingCheck()

    @property
    def config(self) -> Any:
        return self.model.config

    @property
    def name_or_path(self) -> Any:
        return self.model.name_or_path

    @property
    def device(self) -> torch.device:
        return self.model.device

    @property
    def dtype(self) -> torch.dtype:
        return self.model.dtype

    def forward(self, *args: Any, **kwargs: Any) -> Any:
        if torch.is_grad_enabled():
            with torch.no_grad():
                return self.forward(*args, **kwargs)
        _check_eval(self.model)
        ids, embeddings = args[0] if args else kwargs.get("input_ids"), kwargs.get("inputs_embeds")
        length = (
            ids.shape[-1] if ids is not None else 0 if embeddings is None else embeddings.shape[-2]
        )
        # On a GPU, a position out of range is an assertion that ends the process's context.
        if length > (limit := self._limit):
            raise ImkernError(
                f"The input is {length} tokens long, and this model has {limit} positions. "
                f"Tokenize with truncation=True, max_length={limit}."
            )
        wanted = kwargs.get("output_hidden_states")
        wanted = self.config.output_hidden_states if wanted is None else wanted
        return self._call(wanted is not False, args, kwargs)

    def _call(self, hidden_states: bool, args: tuple[Any, ...], kwargs: dict[str, Any]) -> Any:
        if (unwrapped := vars(self.model).get("_original_forward")) is None:
            return self.model(*args, **kwargs)
        warn_of_autocast()
        return unwrapped(*args, **kwargs)


class Live(Served):
    """Serves a model on its own weights, which it reads anew for each call."""

    def __init__(self, model: PreTrainedModel, backend: str, limits: tuple[int, int]) -> None:
        super().__init__(model)
        spec, self._backend = read_spec(model)[0], backend
        if any(map(lora.active, filter(lora.is_lora, model.base_model.modules()))):
            raise ImkernError(
                "This model has a LoRA adapter. Merge it first, with merge_adapter()."
            )
        if projects_positions(spec):
            warn_slower(
                "On live weights DeBERTa projects its relative positions in each call, which "
                "frozen=True does once"
            )
        self._graphs = LiveGraphs(spec, model.device, backend, limits, read_spec(model)[0])

    def _call(self, hidden_states: bool, args: tuple[Any, ...], kwargs: dict[str, Any]) -> Any:
        if hidden_states:  # which only the model itself gives
            return super()._call(hidden_states, args, kwargs)
        try:
            spec, whole = read_spec(self.model)
        except UnfusableError as error:
            warn_slower(f"The model was changed after optimize: {error}")
            return super()._call(hidden_states, args, kwargs)

        def run(request: Request, with_head: bool) -> tuple[Tensor, ...]:
            outputs = self._graphs(spec, request) if with_head or not whole else None
            return outputs or run_live(spec, request, self.device, self._backend, with_head)

        try:
            dtype = spec.dtype.in_torch
            return calls.call(self.model, spec, whole, dtype, run, self._padding, args, kwargs)
        except UnfusableError as error:
            warn_slower(f"optimize calls this model as it is on a padded batch: {error}")
            return super()._call(hidden_states, args, kwargs)


class Frozen(Served):
    """Serves a snapshot. Its `model` has no layers, and is kept for a head that runs in torch."""

    @torch.inference_mode(False)
    def __init__(
        self,
        model: PreTrainedModel,
        precision: str | None = None,
        backend: str = "auto",
        limits: tuple[int, int] | None = None,
    ) -> None:
        """Raises `UnfusableError`."""
        stack = served_family(model.config).stack
        weights = saved_parameters(model).items()
        # The engine packs or copies the layers' matrices, so they need no copy here.
        own = {name for name, weight in weights if weight.dim() < 2 or f"{stack}." not in name}
        super().__init__(model := shared_copy(model, own))
        with torch.autocast(model.device.type, enabled=False):
            spec, self.whole = read_spec(model)
            self.engine = Engine(spec, model.device, precision, backend, limits, copy=False)
        vars(stack_of(model))["_modules"] = {"0": AbsentLayers()}
        # It has the model's dtype, also after a conversion, which the model is slow to find.
        self._first = [next(own for own in model.parameters() if own.is_floating_point())]

    def _call(self, hidden_states: bool, args: tuple[Any, ...], kwargs: dict[str, Any]) -> Any:
        if hidden_states:
            raise ImkernError(
                "A frozen encoder keeps no hidden states but the last. Leave out "
                "output_hidden_states, or frozen=True."
            )
        spec, run, dtype = self.engine.outline, self.engine, self._first[0].dtype
        try:
            return calls.call(self.model, spec, self.whole, dtype, run, self._padding, args, kwargs)
        except UnfusableError as error:
            raise ImkernError(
                f"A snapshot computes nothing for padding, and {error}. Mask them in the head, "
                "give texts of one length, or leave out frozen and precision."
            ) from error


def is_fusable(model: PreTrainedModel) -> bool:
    try:
        read_spec(shared_copy(model))
    except UnfusableError:
        return False
    return True
