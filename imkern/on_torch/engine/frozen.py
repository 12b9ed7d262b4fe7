"""A frozen model on any back end but the C++ program: interpreted, and on a GPU from graphs."""

import torch

from imkern.errors import ImkernError, UnavailableError, warn_slower
from imkern.on_torch.engine import choices
from imkern.on_torch.engine.checks import later_passes_hold, trusted, use_for
from imkern.on_torch.engine.graphs import graphs_of
from imkern.on_torch.engine.interpreter import Interpreter
from imkern.on_torch.kernels.ieee import ieee_products
from imkern.runtime import backends
from imkern.runtime.arrays import Array, DType
from imkern.runtime.contract import state_dtype
from imkern.runtime.engine.plan import Plan
from imkern.runtime.engine.request import Inputs
from imkern.runtime.engine.spec import ModelSpec, outline


def beside_int8(capability: tuple[int, int]) -> torch.dtype:
    """The precision of attention and of the products' results. fp16 could overflow."""
    return torch.bfloat16 if capability >= (8, 0) else torch.float32


def _has_cuda(device: torch.device) -> bool:
    """Whether the CUDA C++ kernels are built, or can be."""
    from imkern.on_torch.kernels.cuda.compiled import is_offered  # which needs Triton

    try:
        if offered := is_offered(device):
            backends.check("cuda", device)
    except UnavailableError as error:
        warn_slower(f"Only Triton's kernels are timed. {error}")
        return False
    return offered


class TorchRunner:
    @torch.inference_mode(False)
    @torch.no_grad()
    @ieee_products()
    def __init__(
        self,
        spec: ModelSpec,
        device: backends.Device,
        products: DType,
        backend: str,
        limits: tuple[int, int] | None,
        copy: bool,
    ) -> None:
        (shapes, arrays), in_int8 = outline(spec), products is DType.INT8
        device = torch.empty(0, device=device).device  # with its index, for other threads
        if in_int8 and device.type not in ("cpu", "cuda"):
            raise ImkernError(f"There is no int8 on {device}. Take 'bf16', or device='cpu'.")
        capability = torch.cuda.get_device_capability(device) if device.type == "cuda" else (8, 0)
        dtype = beside_int8(capability) if in_int8 else products.in_torch
        tunes = choices.has_choices(backends.resolve(backend, device), dtype, device)
        kernels = self.kernels = trusted(spec, backend, dtype, device, use_for(in_int8, tunes))
        competes = tunes and kernels is not backends.module("torch")
        chosen = choices.Choices(device, dtype) if competes else None
        # Later passes in 8 bits err as bf16 does, which is more than a user of fp16 expects.
        rounds_enough = competes and products is DType.BFLOAT16
        run = self._run = Interpreter(
            arrays,
            kernels,
            dtype,
            device,
            chosen,
            in_int8=in_int8,
            later_passes=rounds_enough and later_passes_hold(spec, kernels, device),
            with_cuda=competes and backend == "auto" and _has_cuda(device),
        )
        self.plan, self._on_host = run.plan, device.type == "cpu"
        run.prepare(plan := run.plan(shapes), copy=copy)
        if chosen:
            chosen.time(choices.sample_passes(shapes, run))
        self.graphs = graphs_of(plan, ieee_products()(run.run), device, limits, run.pads)

    def __call__(self, plan: Plan, inputs: Inputs, to_host: bool) -> tuple[Array, ...]:
        replayed = self.graphs and plan is self.graphs.plan and self.graphs(inputs, to_host)
        outputs = replayed or ieee_products()(self._run)(plan, inputs)
        if not (to_host or self._on_host):
            return outputs
        return tuple(output.cpu().to(state_dtype(output.dtype)).numpy() for output in outputs)
