"""A frozen model on any back end but the C++ program: interpreted, and on a GPU from graphs."""

import torch

from imkern.on_torch.engine import choices
from imkern.on_torch.engine.checks import trusted
from imkern.on_torch.engine.graphs import graphs_of
from imkern.on_torch.engine.interpreter import Interpreter
from imkern.on_torch.kernels.ieee import ieee_products
from imkern.runtime import backends
from imkern.runtime.arrays import Array, DType
from imkern.runtime.contract import state_dtype
from imkern.runtime.engine.plan import Plan
from imkern.runtime.engine.request import Inputs
from imkern.runtime.engine.spec import ModelSpec, outline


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
        (shapes, arrays), dtype = outline(spec), products.in_torch
        device = torch.empty(0, device=device).device  # with its index, for other threads
        kernels = self.kernels = trusted(spec, backend, dtype, device)
        competes = choices.has_choices(backends.resolve(backend, device), dtype, device)
        chosen = choices.Choices(device, dtype) if competes else None
        run = self._run = Interpreter(arrays, kernels, dtype, device, chosen)
        self.plan, self._on_host = run.plan, device.type == "cpu"
        run.prepare(plan := run.plan(shapes), copy=copy)
        if chosen and not run.pads:
            chosen.time(choices.sample_passes(shapes, run))
        self.graphs = graphs_of(plan, ieee_products()(run.run), device, limits, run.pads)

    def __call__(self, plan: Plan, inputs: Inputs, to_host: bool) -> tuple[Array, ...]:
        replayed = self.graphs and plan is self.graphs.plan and self.graphs(inputs, to_host)
        outputs = replayed or ieee_products()(self._run)(plan, inputs)
        if not (to_host or self._on_host):
            return outputs
        return tuple(output.cpu().to(state_dtype(output.dtype)).numpy() for output in outputs)
