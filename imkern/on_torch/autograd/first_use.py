"""Before a GPU's kernels serve anyone, a small connection on them is compared with `torch`'s."""

import math
import warnings
from collections import defaultdict
from collections.abc import Callable, Hashable, Mapping
from dataclasses import replace

import torch
from torch import Tensor

from imkern.errors import UnavailableError
from imkern.on_torch.autograd.layer import Layer
from imkern.on_torch.kernels import device_cache
from imkern.runtime import backends
from imkern.runtime.blocks.block import Packing
from imkern.runtime.contract import (
    Kernels,
    Rotary,
    Sequences,
    state_dtype,
)
from imkern.runtime.solvers import solver_for
from imkern.runtime.solvers.config import TRAITS
from imkern.runtime.solvers.solver import ITERATES, NOTHING

OFFSETS = (0, 70, 70, 73, 90)  # more than a tile, an empty sequence and a short one
_MAX_LENGTH = 129  # a bound that is high enough for the kernels that only long texts take
_FACTOR = 4
_PROBLEMS: dict[Hashable, str] = {}  # empty where there is none

Trial = Callable[[Kernels, bool], Mapping[str, Tensor]]
"""A small problem's results on a back end, in the model's precision or, with the flag, in fp64."""
Use = Callable[[Layer, Kernels, Tensor, Packing], dict[str, Tensor]]
"""A layer's results for x. Each use has kernels of its own, and is checked when it comes up."""


def is_checked(backend: str, device: torch.device) -> bool:
    on_a_card = device.type != "cpu" or bool(device_cache.card(device))
    return on_a_card and backends.resolve(backend, device) in backends.FOR_GPUS


def trusted(layer: Layer, device: torch.device, use: Use) -> Kernels:
    """The layer's back end. If it is wrong here, "auto" takes `torch`, and a name raises."""
    kernels, config = backends.load(layer.backend, device), layer.solver.config
    if not is_checked(layer.backend, device):
        return kernels
    weights = replace(layer, adapters=()).weights
    shapes = tuple(t if t is None else tuple(t.shape) for t in weights)
    solver = config and (config.solver, config.backward, config.steps > 0)
    subject = use.__name__, layer.block.name, layer.settings, solver, shapes
    return passing(
        layer.backend, device, layer.dtype, subject, lambda: mismatch(layer, kernels, device, use)
    )


def passing(
    backend: str,
    device: torch.device,
    dtype: torch.dtype,
    subject: Hashable,
    check: Callable[[], str],
) -> Kernels:
    """As `trusted`, for any check. It says what is wrong, and runs once for each `subject`."""
    name = backends.resolve(backend, device)
    key = device, backend, torch.backends.cuda.matmul.fp32_precision, name, dtype, subject
    if first := key not in _PROBLEMS:
        _PROBLEMS[key] = _verdict(check, device, repr(key[2:]))
    if not _PROBLEMS[key]:
        return backends.load(backend, device)
    problem = f"The {name!r} back end fails its check on {device} in {dtype}: {_PROBLEMS[key]}"
    if backend != "auto":
        raise UnavailableError(f"{problem}\nUse backend='torch', and please report this.")
    if first:
        warnings.warn(
            f"{problem}\nFalling back to the slower 'torch' back end. Please report this.",
            RuntimeWarning,
            stacklevel=2,
        )
    return backends.module("torch")


def _verdict(check: Callable[[], str], device: torch.device, subject: str) -> str:
    found = device_cache.recall("checks", device, subject)
    if isinstance(found, str):
        return found
    try:
        found = check()
    except torch.OutOfMemoryError:
        raise
    except Exception as error:  # a missing compiler, say, which the next process may have
        return f"{type(error).__name__}: {error}"
    device_cache.remember("checks", device, subject, found)
    return found


def relative_error(got: Tensor, truth: Tensor) -> float:
    return float((got.double() - truth).norm() / truth.norm())


def allowance(dtype: torch.dtype, plain: float) -> float:
    """The relative error that passes, where the `torch` back end's is `plain`."""
    return _FACTOR * plain + max(torch.finfo(dtype).eps, 1e-5)


def compare(trial: Trial, kernels: Kernels, dtype: torch.dtype) -> str:
    """What is wrong, if anything."""
    reference = backends.module("torch")
    truth, expected, got = trial(reference, True), trial(reference, False), trial(kernels, False)
    for what, exact in truth.items():
        ours, theirs = (relative_error(own[what], exact) for own in (got, expected))
        if not ours <= allowance(dtype, theirs):
            return (
                f"a small problem's {what} is {ours:.1e} from the fp64 answer, "
                f"and the 'torch' back end's {theirs:.1e}."
            )
    return ""


def mismatch(layer: Layer, kernels: Kernels, device: torch.device, use: Use) -> str:
    return compare(layer_trial(layer, device, use), kernels, layer.dtype)


def random_tensors(device: torch.device) -> Callable[..., Tensor]:
    """Makes tensors of given sizes, which are the same on every device and in every process."""
    generator = torch.Generator().manual_seed(0)

    def random(*shape: int) -> Tensor:
        values = torch.randn(shape, generator=generator, device="cpu", dtype=torch.float32)
        return values.to(device)

    return random


def layer_trial(layer: Layer, device: torch.device, use: Use) -> Trial:
    """A small connection. It takes the layer's shapes and settings, but not its weights."""
    random = random_tensors(device)

    def weight(like: Tensor, is_bias: bool) -> Tensor:
        if like.ndim == 2:
            return random(*like.shape) / math.sqrt(like.shape[1])
        return 0.2 * random(*like.shape) + (not is_bias)

    tensors = [
        t if t is None else weight(t, i % 2 == 1).to(layer.dtype)
        for i, t in enumerate(layer.tensors)
    ]
    config = layer.solver.config
    if config:  # steps that are large enough to see, and small enough not to amplify rounding
        plain = {"step_size": 0.5, "phi": "increment", "tol": None}
        plain |= {"lr": 0.02} if "lr" in TRAITS[config.solver].reads else {}
        config = replace(config, steps=min(config.steps, 2), **plain)  # type: ignore[arg-type]
    small = replace(layer, tensors=tensors, solver=solver_for(config), adapters=())
    hidden = next(t.shape[1] for t in tensors if t is not None and t.dim() == 2)
    x = random(OFFSETS[-1], hidden).to(layer.dtype)
    angles = 3 * random(len(x), hidden // layer.settings.heads // 2)

    def results(kernels: Kernels, exact: bool) -> Mapping[str, Tensor]:
        state = state_dtype(dtype := torch.float64 if exact else layer.dtype)
        packing = Packing(
            Sequences(torch.tensor(OFFSETS, device=device), len(x), _MAX_LENGTH),
            torch.arange(len(x), device=device),
            {layer.settings.rotary or "": Rotary(angles.cos().to(state), angles.sin().to(state))},
        )
        with torch.no_grad(), backends.without_autocast(device):
            return use(replace(small, dtype=dtype), kernels, x, packing)

    return results


def forward(
    layer: Layer, kernels: Kernels, x: Tensor, packing: Packing, save: str = NOTHING
) -> dict[str, Tensor]:
    seed, solver = torch.ones(1, dtype=torch.int64, device=x.device), layer.solver
    grads = layer.zero_gradients([True] * len(layer.weights), joined=True)
    equation = layer.equation(x, packing, seed, weights := layer.bind(kernels, grads))
    h, saved = solver.solve(equation, save)
    results = {"output": h}
    if solver.config and solver.config.steps:  # an error in the steps hides behind the start
        results["correction"] = h - equation.start(keep=False)[0].state
    if save != NOTHING:
        dh = x.flip(0, 1).to(h.dtype)  # as good as random, and the same in every precision
        results["input's gradient"] = solver.backward(equation, dh, saved, save)
        weights.flush()
        parts = defaultdict(list)
        for number, grad in enumerate(grads):
            if grad is not None:
                kind = "vectors" if grad.dim() == 1 else "matrices"
                parts[kind if number < len(layer.tensors) else "tables"].append(grad.flatten())
        results |= {f"{kind}' gradient": torch.cat(own) for kind, own in parts.items()}
    return results


def backward(layer: Layer, kernels: Kernels, x: Tensor, packing: Packing) -> dict[str, Tensor]:
    return forward(layer, kernels, x, packing, ITERATES)
