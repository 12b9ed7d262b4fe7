"""Training from CUDA graphs: a layer's rows are padded to a bucket, and both its passes replay."""

import os
from typing import Any
from weakref import WeakValueDictionary

import torch
from torch import Tensor, nn
from torch.utils.weak import WeakTensorKeyDictionary

from imkern.on_torch.autograd import first_use, ops
from imkern.on_torch.autograd.layer import Layer
from imkern.on_torch.autograd.watchers import is_watched
from imkern.on_torch.engine import capture
from imkern.on_torch.engine.replays import Replays, Results
from imkern.runtime import backends
from imkern.runtime.blocks.block import Packing
from imkern.runtime.engine.buckets import bucket_for
from imkern.runtime.solvers.solver import NOTHING

MAX_TOKENS = 8192  # past them the launches are hidden by the arithmetic, and the copies are not

# A device's graphs, and so their memory, last as long as a weight that was trained from them.
_REPLAYS: WeakValueDictionary[torch.device, Replays] = WeakValueDictionary()
_KEEPERS: Any = WeakTensorKeyDictionary()


def run(
    layer: Layer, x: Tensor, packing: Packing, *, recompute: bool = True, seed: Tensor | None = None
) -> Tensor:
    """As `ops.run`. The seed is an input of the graphs, so each replay has its own masks."""
    return ops.run(layer, x, packing, recompute=recompute, seed=seed, op=_forward)


def _gains_from_graphs(a: ops.Arguments) -> bool:
    """The `torch` back end would pay for every spare text, since its attention pads them."""
    on_a_gpu = backends.resolve(a.backend, a.x.device) in backends.FOR_GPUS and not a.x.is_meta
    plain = backends.module("torch")
    return on_a_gpu and first_use.trusted(a.layer(), a.x.device, first_use.forward) is not plain


def _replays(a: ops.Arguments) -> Replays | None:
    if is_watched(a.x) or a.save == NOTHING or not 0 < len(a.x) <= MAX_TOKENS:
        return None
    keeper = next((weight for weight in a.weights if type(weight) is nn.Parameter), None)
    wanted = os.environ.get("IMKERN_TRAINING_GRAPHS") != "0" and type(a.x) is Tensor
    if keeper is None or not (wanted and _gains_from_graphs(a)):
        return None
    replays = _REPLAYS.get(device := a.x.device)
    if replays is None and (recorder := capture.recorder(device)):
        replays = _REPLAYS[device] = Replays(recorder, device)
    _KEEPERS[keeper] = replays
    return replays


def _padded(a: ops.Arguments) -> ops.Arguments:
    """Spare rows form texts of their own, whose cotangent is 0.

    They repeat the first row. A row of zeros has a huge 1/σ, whose overflow times 0 would be NaN.
    """
    tokens, texts = len(a.x), len(a.offsets) - 1
    bucket = bucket_for(tokens, texts, a.max_length, pads=False)

    def repeated(rows: Tensor | None) -> Any:
        if rows is None or tokens == bucket.tokens:
            return rows
        return torch.cat([rows, rows[:1].detach().expand(bucket.tokens - tokens, -1)])

    def numbers(start: int, count: int, step: int = 1) -> Tensor:
        return torch.arange(start, start + count * step, step, device=a.x.device)

    ends = numbers(tokens + bucket.longest, bucket.texts - texts, bucket.longest)
    offsets = torch.cat([a.offsets, ends.clamp_(max=bucket.tokens)])
    places = None if a.places is None else torch.cat([a.places, numbers(0, bucket.tokens - tokens)])
    x, cos, sin = map(repeated, (a.x, a.cos, a.sin))
    return a._replace(
        x=x, offsets=offsets, places=places, cos=cos, sin=sin, max_length=bucket.longest
    )


def _forward(*given: Any) -> Results:
    """Stands for `ops.forward`."""
    if (replays := _replays(a := ops.Arguments(*given))) is None:
        results: Results = ops.forward(*given)
        return results
    padded = _padded(a)
    return _Replayed.apply(replays, padded, padded.x, *a.weights)[: len(a.x)], []


class _Replayed(torch.autograd.Function):
    """What it saves are ordinary tensors, so checkpointing and `retain_graph` work as ever."""

    @staticmethod
    def forward(ctx: Any, replays: Replays, a: ops.Arguments, *_: Tensor) -> Tensor:
        # Of what is saved, some parts are never written, so h alone is judged.
        h, saved = replays(ops.forward, a, a.dtype, judged=slice(1))
        ctx.save_for_backward(a.x, a.offsets, a.places, a.cos, a.sin, a.seed, *a.weights, *saved)
        ctx.replays, ctx.settings = replays, a[a._fields.index("max_length") :]
        return h

    @staticmethod
    def backward(ctx: Any, dh: Tensor) -> tuple[Tensor | None, ...]:
        x, offsets, places, cos, sin, seed, *rest = ctx.saved_tensors
        trainable = [*ctx.needs_input_grad[3:]]
        weights, saved = rest[: len(trainable)], rest[len(trainable) :]
        a = ops.Arguments(x, weights, offsets, places, cos, sin, seed, *ctx.settings)
        given = dh, saved, trainable, *a
        if torch.is_grad_enabled() or is_watched(dh):  # the op refuses a second derivative
            dx, dweights = ops.backward(*given)
        else:
            dx, dweights = ctx.replays(ops.backward, given, a.dtype, judged=slice(None))
        return None, None, dx, *(dweights.pop(0) if wanted else None for wanted in trainable)
