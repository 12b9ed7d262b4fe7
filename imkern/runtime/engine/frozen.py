"""A snapshot of a model, in the form that runs fastest on its device."""

from __future__ import annotations

from typing import TYPE_CHECKING, Protocol, Self

from imkern.errors import ImkernError
from imkern.runtime import backends
from imkern.runtime.arrays import Array, DType, as_dtype
from imkern.runtime.backends import Device, device_type
from imkern.runtime.compiled.processor import best, for_attention
from imkern.runtime.engine.plan import Plan
from imkern.runtime.engine.program import Programs
from imkern.runtime.engine.request import Inputs, Request
from imkern.runtime.engine.spec import ModelSpec, outline

if TYPE_CHECKING:
    import torch

DTYPES = {"fp32": DType.FLOAT32, "fp16": DType.FLOAT16, "bf16": DType.BFLOAT16}
# Each rises whenever a frozen model comes to round otherwise.
_ARITHMETIC, _TORCH_ARITHMETIC, _GPU_ARITHMETIC = 7, 4, 6


def own_precision(dtype: DType | torch.dtype, backend: str, device: Device) -> str | None:
    """The precision that stands for a model's dtype, if any does. The CPU has no fp16 products."""
    if backends.resolve(backend, device) == "cpu" and as_dtype(dtype) is DType.FLOAT16:
        return "fp32"
    return next((name for name, own in DTYPES.items() if own is as_dtype(dtype)), None)


def instructions(precision: str, backend: str, device: Device, model_type: str) -> str:
    """What a frozen model multiplies with here, and so how it rounds. Certificates record it."""
    if (resolved := backends.resolve(backend, device)) != "cpu":
        from imkern.on_torch.kernels import device_cache

        number = _GPU_ARITHMETIC if resolved in backends.FOR_GPUS else _TORCH_ARITHMETIC
        card = device_cache.card(backends.find_device(device)) or device_type(device)
        return f"{resolved} on {card} (arithmetic {number})"
    used, attention = best(precision), for_attention(precision, "deberta" in model_type)
    used += "" if attention in (used, precision) else f" and {attention} attention"
    return f"{used} (arithmetic {_ARITHMETIC})"


class Runner(Protocol):
    """One model's weights, in the form that a device reads."""

    @property
    def graphs(self) -> object:
        """None, unless requests replay CUDA graphs."""

    def plan(self, outline: ModelSpec) -> Plan:
        """Of the model, or of a variant that reads no other weights."""

    def __call__(self, plan: Plan, inputs: Inputs, to_host: bool) -> tuple[Array, ...]: ...


class Engine:
    """A frozen model, which any thread may call. It keeps matrices only as it multiplies them.

    On the `cpu` back end it needs no torch, unless it runs in fp64.
    """

    def __init__(
        self,
        spec: ModelSpec,
        device: Device,
        precision: str | None = None,
        backend: str = "auto",
        limits: tuple[int, int] | None = None,
        *,
        copy: bool = True,
    ) -> None:
        """
        Args:
            spec: The model.
            device: Where it runs.
            precision: Of the layers' products. None is the model's own.
            backend: As in `apply`.
            limits: The most texts, and tokens in one, of a request that replays a CUDA graph.
            copy: False shares the tables and vectors, for a caller who will not change them.
        """
        own, resolved = spec.layers[0].dtype, backends.resolve(backend, device)
        precision = precision or own_precision(own, backend, device)
        self.outline, arrays = outline(spec)
        self._run: Runner
        self.backend = resolved  # which really runs, after the checks on first use
        if resolved == "cpu" and precision == "fp16":
            raise ImkernError(
                "precision='fp16' needs a GPU, and this is the 'cpu' back end. Take 'int16', which "
                "errs about as little."
            )
        if resolved == "cpu" and precision:
            backends.check(resolved, device)
            self._run = Programs(self.outline, arrays, precision, copy)
        elif precision == "int16":
            raise ImkernError(
                f"precision='int16' needs the 'cpu' back end, not {resolved!r} on {device}. On a "
                "GPU take 'fp16', which errs about as little. Or give device='cpu'."
            )
        else:
            from imkern.on_torch.engine.frozen import TorchRunner

            dtype = (DTYPES | {"int8": DType.INT8})[precision] if precision else own
            self._run = run = TorchRunner(spec, device, dtype, backend, limits, copy)
            self.backend = resolved if run.kernels is backends.module(resolved) else "torch"
        self.plan, self.graphs = self._run.plan(self.outline), self._run.graphs
        self._plans = {(spec.embeddings.words is None, True, False): (self.outline, self.plan)}

    def __call__(self, request: Request, with_head: bool = True) -> tuple[Array, ...]:
        """Returns the outputs for real tokens: the spec's, or those of `spec.without_head()`.

        They are numpy arrays of at least 32 bits on the CPU or with `request.to_host`.
        """
        key = request.vectors is not None, with_head, request.every_token
        if key not in self._plans:
            variant = request.variant(self.outline, with_head)
            plan = self.plan if variant == self.outline else self._run.plan(variant)
            self._plans[key] = variant, plan
        variant, plan = self._plans[key]
        return self._run(plan, request.inputs(variant, plan), request.to_host)

    def profile(self, request: Request) -> list[float] | None:
        """The seconds of each operation of `plan`, on one thread. None unless C++ runs the plan."""
        if not isinstance(self._run, Programs):
            return None
        return self._run.profile(self.plan, request.inputs(self.outline, self.plan))

    def __deepcopy__(self, memo: object) -> Self:
        return self  # nothing can change it
