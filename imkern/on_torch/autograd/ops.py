"""A layer as one functional `torch.library` op, and its backward pass as another.

Exported programs store an op's name and arguments, so neither may change. What later families
need goes at the end of the list of weights, and after the block's name.
"""

import json
from collections.abc import Callable, Sequence
from dataclasses import replace
from functools import cache
from itertools import islice
from typing import Any, NamedTuple, NoReturn

import torch
from torch import Tensor
from torch.autograd import forward_ad

from imkern.on_torch.autograd import first_use
from imkern.on_torch.autograd.layer import Layer
from imkern.on_torch.autograd.low_rank import Adapter
from imkern.on_torch.autograd.read_rows import read_rows
from imkern.runtime import backends
from imkern.runtime.blocks import BLOCKS
from imkern.runtime.blocks.block import LayerSettings, Packing
from imkern.runtime.contract import Relative, Rotary, Sequences, state_dtype
from imkern.runtime.solvers import solver_for
from imkern.runtime.solvers.config import IMConfig
from imkern.runtime.solvers.solver import EVERYTHING, ITERATES, NOTHING, Solver

_SCHEMA = (
    "Tensor x, Tensor[] weights, Tensor offsets, Tensor? places, Tensor? cos, Tensor? sin, "
    "Tensor? seed, SymInt max_length, str block, bool[] present, int heads, float[] eps, "
    "float[] dropouts, int? window, str solver, str backend, ScalarType dtype, str save"
)


class Arguments(NamedTuple):
    """The arguments of `_SCHEMA`, by name."""

    x: Tensor
    weights: list[Tensor]  # those that are `present`, of `Layer.weights` and then any buckets
    offsets: Tensor
    places: Tensor | None
    cos: Tensor | None
    sin: Tensor | None
    seed: Tensor | None
    max_length: int
    # "name [activation [Relative.scale]]", and then ";module p site" for each `Adapter`. Without
    # an activation, it is GELU.
    block: str
    present: list[bool]
    heads: int
    eps: list[float]
    dropouts: list[float]
    window: int | None
    solver: str  # `Solver.record`
    backend: str
    dtype: torch.dtype
    save: str

    def spread(self, values: Sequence[Any]) -> list[Any]:
        """Lays out a value for each of `weights` in the layer's order, with None if absent."""
        each = iter(values)
        return [next(each) if present else None for present in self.present]

    def layer(self) -> Layer:
        (name, *options), *adapted = (part.split() for part in self.block.split(";"))
        rotary = None if self.cos is None else ""
        settings = LayerSettings(
            self.heads, tuple(self.eps), tuple(self.dropouts), self.window, rotary, *options[:1]
        )
        block, each = BLOCKS[name], iter(self.spread(self.weights))
        tensors = list(islice(each, 2 * len(block.MODULES)))
        tables = list(islice(each, 3 if len(options) > 1 else 0))
        adapters = [
            Adapter(module, float(p), int(site), next(each), next(each))
            for module, p, site in adapted
        ]
        relative = Relative(float(options[1]), next(each).contiguous(), *tables) if tables else None
        solver = _solver(self.solver)
        return Layer(block, settings, tensors, solver, self.backend, self.dtype, relative, adapters)

    def packing(self) -> Packing:
        sequences = Sequences(self.offsets.contiguous(), self.x.shape[0], self.max_length)
        places = None if self.places is None else self.places.contiguous()
        if self.cos is None or self.sin is None:
            return Packing(sequences, places)
        return Packing(
            sequences, places, {"": Rotary(self.cos.contiguous(), self.sin.contiguous())}
        )


@cache
def _solver(record: str) -> Solver:
    fields = json.loads(record)
    return solver_for(fields and IMConfig.restored(fields, "This program's IM connection"))


def arguments(
    layer: Layer, x: Tensor, packing: Packing, seed: Tensor | None, save: str
) -> tuple[Any, ...]:
    heads, eps, dropouts, window, rotary, activation = layer.settings
    cos, sin = (None, None) if rotary is None else packing.rotaries[rotary]
    block, tensors, sequences = layer.block.name, layer.weights, packing.sequences
    if layer.relative:
        block = f"{block} {activation} {layer.relative.scale}"
        tensors.append(layer.relative.buckets)
    elif activation != "gelu":
        block = f"{block} {activation}"
    block += "".join([f";{own.module} {own.p} {own.site}" for own in layer.adapters])
    weights, present = [t for t in tensors if t is not None], [t is not None for t in tensors]
    return (
        *(x, weights, sequences.offsets, packing.places, cos, sin, seed, sequences.max_length),
        *(block, present, heads, list(eps), list(dropouts), window),
        *(layer.solver.record, layer.backend, layer.dtype, save),
    )


def run(
    layer: Layer,
    x: Tensor,
    packing: Packing,
    *,
    recompute: bool = True,
    seed: Tensor | None = None,
    op: Callable[..., Any] | None = None,
) -> Tensor:
    """h for the packed tokens x. It can be differentiated once, in x and the layer's weights.

    The dropout masks come from torch's generator, unless a `seed` is given. `op` stands for
    `forward`, as one that replays it from a CUDA graph does.
    """
    layer.block.check(x.shape[1], x.device, layer.tensors)
    inputs, save = [x, *(t for t in layer.weights if t is not None)], NOTHING
    # torch would drop a tangent without a word when nothing requires a gradient.
    if any(forward_ad.unpack_dual(tensor).tangent is not None for tensor in inputs):
        raise RuntimeError("imkern's layers do not support forward-mode differentiation.")
    if torch.is_grad_enabled() and any(tensor.requires_grad for tensor in inputs):
        save = ITERATES if recompute else EVERYTHING
    if seed is None and layer.drops:
        seed = torch.randint(2**63 - 1, (1,), device=x.device)
    h: Tensor = (op or forward)(*arguments(layer, x, packing, seed, save))[0]
    return h


def _dense(tensor: Tensor, dtype: torch.dtype) -> Tensor:
    """A fresh copy: contiguous, aligned, and safe for an op to return."""
    return tensor.to(state_dtype(dtype), memory_format=torch.contiguous_format, copy=True)


def _unshared(tensors: Sequence[Tensor]) -> list[Tensor]:
    """An op may not return one tensor twice."""
    first = {id(tensor): i for i, tensor in enumerate(tensors)}
    return [t if first[id(t)] == i else t.clone() for i, t in enumerate(tensors)]


@torch.library.custom_op(
    "imkern::layer", mutates_args=(), schema=f"({_SCHEMA}) -> (Tensor, Tensor[])"
)
def forward(*given: Any) -> tuple[Tensor, list[Tensor]]:
    a = Arguments(*given)
    with torch.autocast(a.x.device.type, enabled=False):
        kernels = first_use.trusted(layer := a.layer(), a.x.device, first_use.forward)
        equation = layer.equation(_dense(a.x, a.dtype), a.packing(), a.seed, layer.bind(kernels))
        h, saved = layer.solver.solve(equation, a.save)
    h, *saved = _unshared([h.to(a.x.dtype), *saved])
    return h, saved


@forward.register_fake
def _(*given: Any) -> tuple[Tensor, list[Tensor]]:
    """The solver knows what it saves, and the plain kernels can run on fake tensors."""
    a = Arguments(*given)
    layer = a.layer()
    if a.save == EVERYTHING:
        kernels = backends.module(backends.resolve(a.backend, a.x.device))
        layer = replace(layer, dtype=kernels.operand_dtype(a.dtype))
    with torch.autocast(a.x.device.type, enabled=False):
        equation = layer.equation(a.x, a.packing(), None, layer.bind(backends.module("torch")))
        saved = layer.solver.saved_like(equation, a.save)
    return a.x.new_empty(a.x.shape), [tensor.new_empty(tensor.shape) for tensor in saved]


@torch.library.custom_op(
    "imkern::layer_backward",
    mutates_args=(),
    schema=f"(Tensor dh, Tensor[] saved, bool[] trainable, {_SCHEMA}) -> (Tensor, Tensor[])",
)
def backward(
    dh: Tensor, saved: list[Tensor], trainable: list[bool], *given: Any
) -> tuple[Tensor, list[Tensor]]:
    """Returns the gradients of x and of the trainable weights."""
    a = Arguments(*given)
    kernels = first_use.trusted(layer := a.layer(), a.x.device, first_use.backward)
    backend = backends.resolve(a.backend, a.x.device)
    joined = backend in backends.FOR_GPUS and kernels is not backends.module("torch")
    # On a GPU, finding them would wait for the device. A solver's steps mix all rows.
    rows = read_rows(dh) if backend == "cpu" and layer.solver.config is None else None
    # Joining saves launches and costs a copy, since an op's results may not share memory.
    grads = layer.zero_gradients(a.spread(trainable)[: len(layer.weights)], joined=joined)
    with torch.autocast(a.x.device.type, enabled=False):
        names, tokens = layer.block.PRODUCTS, dh.shape[0]
        products = {name: layer.product(kernels, name, tokens=tokens) for name in names}
        weights = layer.bind(kernels, grads, rows, products)
        equation = layer.equation(_dense(a.x, a.dtype), a.packing(), a.seed, weights)
        dx = layer.solver.backward(equation, _dense(dh, a.dtype), saved, a.save)
        weights.flush()
    pairs = zip(layer.weights, grads, strict=True)
    dweights = [
        g.to(w.dtype, copy=g.untyped_storage().nbytes() > g.nbytes)
        for w, g in pairs
        if w is not None and g is not None
    ]
    return dx.to(a.x.dtype), dweights


@backward.register_fake
def _(
    dh: Tensor,
    saved: list[Tensor],
    trainable: list[bool],
    x: Tensor,
    weights: list[Tensor],
    *_: Any,
) -> tuple[Tensor, list[Tensor]]:
    wanted = zip(weights, trainable, strict=True)
    return x.new_empty(x.shape), [w.new_empty(w.shape) for w, trained in wanted if trained]


def _setup(ctx: Any, inputs: tuple[Any, ...], output: tuple[Tensor, list[Tensor]]) -> None:
    x, weights, offsets, places, cos, sin, seed, *ctx.settings = inputs
    ctx.weight_count = len(weights)
    ctx.mark_non_differentiable(*output[1])
    ctx.set_materialize_grads(False)  # or each saved tensor would get a cotangent of zeros
    ctx.save_for_backward(x, offsets, places, cos, sin, seed, *weights, *output[1])


def _backward(ctx: Any, dh: Tensor | None, _: list[None]) -> tuple[Any, ...]:
    x, offsets, places, cos, sin, seed, *rest = ctx.saved_tensors
    weights, saved = rest[: ctx.weight_count], rest[ctx.weight_count :]
    a = Arguments(x, weights, offsets, places, cos, sin, seed, *ctx.settings)
    if a.save == NOTHING:
        raise RuntimeError("This fused layer ran with save='nothing', so it has no gradient.")
    trainable = ctx.needs_input_grad[1]
    dx, dweights = backward(torch.zeros_like(x) if dh is None else dh, saved, trainable, *a)
    grads = [dweights.pop(0) if wanted else None for wanted in trainable]
    return dx, grads, *[None] * (len(a) - 2)


def _refuse_second_derivative(*_: Any) -> NoReturn:
    raise RuntimeError(
        "A fused layer can be differentiated once: its backward pass is written by hand. "
        "Gradient penalties and Hessian-vector products through it are not supported."
    )


forward.register_autograd(_backward, setup_context=_setup)
backward.register_autograd(_refuse_second_derivative)
