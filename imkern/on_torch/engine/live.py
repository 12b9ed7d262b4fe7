"""Running a model on its own weights, as they are at each call."""

from typing import Any

import numpy
import torch
from torch import Tensor

from imkern.errors import warn_slower
from imkern.on_torch.engine.checks import trusted
from imkern.on_torch.engine.graphs import graphs_of
from imkern.on_torch.engine.interpreter import Interpreter, tensor_of
from imkern.runtime.arrays import Array
from imkern.runtime.engine.request import Request
from imkern.runtime.engine.spec import ModelSpec, Projection, leaves, mapped, outline


def run_live(
    spec: ModelSpec, request: Request, device: torch.device, backend: str, with_head: bool = True
) -> tuple[Tensor, ...]:
    """Runs a request as an `Engine` would, but keeps no copy of a weight that could go stale."""
    if device.type == "cpu":  # a GPU's kernels are compiled for the number of buckets
        spec = _within_reach(spec, int(numpy.diff(request.offsets).max(initial=1)))
    (shapes, tensors), dtype = outline(spec), _products(spec)
    run = Interpreter(tensors, trusted(spec, backend, dtype, device), dtype, device)
    plan = run.plan(variant := request.variant(shapes, with_head))
    return run(plan, request.inputs(variant, plan))


def projects_positions(spec: ModelSpec) -> bool:
    return any(leaves(layer.relative, Projection) for layer in spec.layers[:1])


def _within_reach(spec: ModelSpec, length: int) -> ModelSpec:
    """The spec with only those of DeBERTa's buckets that texts of this length can reach.

    Live weights project them in each call, and all 512 would cost as much as 85 tokens do.
    """
    if not projects_positions(spec):
        return spec
    relative: Any = spec.layers[0].relative
    # Each reach has a plan of its own, so there are few: 8, 16, 24, 32, 48, 64, 96 and so on.
    step, radius = max(8, 2 ** length.bit_length() // 4), len(relative.buckets) // 2
    reach = min(length + -length % step, radius)
    buckets = relative.buckets[radius - reach : radius + reach + 1]
    rows, buckets = slice(buckets.min(), buckets.max() + 1), buckets - buckets.min()

    def cut(layer: Any) -> Any:
        tables = mapped(layer.relative, Projection, lambda own: own._replace(table=own.table[rows]))
        return layer._replace(relative=tables._replace(buckets=buckets))

    return spec._replace(layers=tuple(map(cut, spec.layers)))


def _products(spec: ModelSpec) -> torch.dtype:
    """A spec with no layers gives the embeddings alone."""
    return (spec.layers[0].dtype if spec.layers else spec.dtype).in_torch


def _address(array: Array | Projection) -> int:
    """A live model's numpy arrays follow from its config, and each reading gives the same ones."""
    return array.data_ptr() if isinstance(array, Tensor) else id(array)


class LiveGraphs:
    """Graphs hold the weights' addresses, so they follow any change that is made in place.

    A tensor that is derived from weights, such as DeBERTa's projected positions, is made anew by
    each reading of the model. The graphs read a copy, which each call brings up to date.
    """

    @torch.inference_mode(False)
    def __init__(
        self,
        spec: ModelSpec,
        device: torch.device,
        backend: str,
        limits: tuple[int, int],
        again: ModelSpec,
    ) -> None:
        """`again` is a second reading of the model, which shows what is derived."""
        (self._outline, tensors), dtype = outline(spec), _products(spec)
        pairs = zip(tensors, outline(again)[1], strict=True)
        self._addresses = [_address(a) if _address(a) == _address(b) else None for a, b in pairs]
        self._tensors = held = [
            tensor_of(array, device).to(device, copy=address is None)
            for array, address in zip(tensors, self._addresses, strict=True)
        ]
        kernels = trusted(spec, backend, dtype, device)

        def run(*given: Any) -> tuple[Tensor, ...]:  # joins Q, K and V anew, within the graph
            return Interpreter(held, kernels, dtype, device).run(*given)

        first = Interpreter(held, kernels, dtype, device)
        self._graphs = graphs_of(first.plan(self._outline), run, device, limits, first.pads)

    def __call__(self, spec: ModelSpec, request: Request) -> tuple[Tensor, ...] | None:
        """Replays a graph, or returns None if none can take this request."""
        if self._graphs is None or request.vectors is not None:
            return None
        shapes, tensors = outline(spec)
        each = list(zip(self._tensors, tensors, self._addresses, strict=False))
        if shapes != self._outline or any(at not in (None, _address(now)) for _, now, at in each):
            warn_slower("The model was moved, cast or changed after optimize, so no graph is used")
            return None
        for held, now, address in each:
            if address is None:
                held.copy_(tensor_of(now, held.device))
        return self._graphs(request.inputs(shapes, self._graphs.plan))
