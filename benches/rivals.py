"""What a good engineer would try in place of imkern. Each maps a batch to the last hidden state."""

from typing import NamedTuple

import torch
from torch.nn import functional as ops

import imkern
from imkern.on_torch.engine.capture import Recorder
from imkern.on_torch.kernels.torch.anderson import _weights
from imkern.runtime.contract import MEMORY, STEEPNESS_FLOOR, state_dtype
from imkern.tools.bench.contenders import Contender

CONFIG = imkern.IMConfig(solver="polyak")
GROUPS = 4  # into which a sorted batch is cut


def eager(model, config=CONFIG):
    return lambda batch: Contender(model, config)(batch, False)["outputs"][0]


def by_length(run):
    """Texts of like length run together, with less padding."""

    def sorted_run(batch):
        lengths, output = batch["attention_mask"].sum(1), None
        for rows in lengths.argsort().chunk(GROUPS):
            longest = int(lengths[rows].max())
            h = run({name: value[rows, :longest] for name, value in batch.items()})
            if output is None:
                output = h.new_zeros(*batch["attention_mask"].shape, h.shape[-1])
            output[rows, :longest] = h
        return output

    return sorted_run


class _Bert(NamedTuple):
    """A layer's weights and biases, with Q, K and V as one product."""

    qkv: tuple
    project: tuple
    first_norm: tuple
    up: tuple
    down: tuple
    second_norm: tuple
    heads: int
    eps: float

    @classmethod
    def of(cls, layer, dtype):
        own, after = layer.attention.self, layer.attention.output
        modules = after.dense, after.LayerNorm, layer.intermediate.dense, layer.output.dense
        pairs = [(one.weight, one.bias) for one in (*modules, layer.output.LayerNorm)]
        qkv = zip(*((one.weight, one.bias) for one in (own.query, own.key, own.value)), strict=True)
        cast = (tuple(t.to(dtype) for t in pair) for pair in (map(torch.cat, qkv), *pairs))
        return cls(*cast, own.num_attention_heads, after.LayerNorm.eps)


def _bert(layer, x, mask, kept):
    """`kept` has the three masks of dropout, which all of a connection's passes share."""
    q, k, v = ops.linear(x, *layer.qkv).unflatten(2, (3, layer.heads, -1)).permute(2, 0, 3, 1, 4)
    if kept:  # fused attention takes no such mask, and has no second derivative
        scores = q @ k.mT * q.shape[-1] ** -0.5
        scores = scores if mask is None else scores.masked_fill(~mask, -torch.inf)
        context = (scores.softmax(-1) * kept[0]) @ v
    else:
        context = ops.scaled_dot_product_attention(q, k, v, mask)
    branch = ops.linear(context.transpose(1, 2).flatten(2), *layer.project)
    branch = branch * kept[1] if kept else branch
    a = ops.layer_norm(x + branch, x.shape[2:], *layer.first_norm, layer.eps)
    branch = ops.linear(ops.gelu(ops.linear(a, *layer.up)), *layer.down)
    branch = branch * kept[2] if kept else branch
    return ops.layer_norm(a + branch, x.shape[2:], *layer.second_norm, layer.eps)


def _layer(layer, x, mask, kept=(), **positions):
    if isinstance(layer, _Bert):
        return _bert(layer, x, mask, kept)
    y = layer(x, mask, **positions)
    return y[0] if isinstance(y, tuple) else y


def _step(layer, x, h, mask, real, kept):
    y, pull = torch.func.vjp(lambda at: _layer(layer, at, mask, kept), h)
    r = (2 * h - x - y) * real
    g = 2 * (2 * r - pull(r)[0])
    squares, steepness = (t.square().sum((1, 2), keepdim=True) for t in (r, g))
    size = (squares / steepness.clamp(min=STEEPNESS_FLOOR)).clamp(max=CONFIG.lr)
    return h - size.to(g.dtype) * g


def _mix(x, h, y, real, rs, zs, gram):
    """Anderson's next h, and the history.

    Only the Gram matrix's last row is new. Its sums and the mix are elementwise, so that a compiler
    can fuse them: as batched products of five long rows they would leave a GPU nearly idle.
    """
    r = ((2 * h - x - y) * real).flatten(1).to(state_dtype(h.dtype))
    rs, zs = [*rs, r][-MEMORY:], [*zs, h.flatten(1) - r / 2][-MEMORY:]
    dots = torch.stack([(earlier * r).sum(1) for earlier in rs], 1)
    if gram is None:
        gram = dots[:, None]
    else:
        above = torch.cat([gram[:, 1 - MEMORY :, 1 - MEMORY :], dots[:, :-1, None]], 2)
        gram = torch.cat([above, dots[:, None]], 1)
    weights = _weights(gram)
    mixed = sum(weights[:, number, None] * z for number, z in enumerate(zs))
    return mixed.view_as(h).to(h.dtype), rs, zs, gram


def _dropout_masks(h, config):
    def mask(shape, share):
        return ops.dropout(h.new_ones(shape), share) if share else 1

    scores = len(h), config.num_attention_heads, h.shape[1], h.shape[1]
    states = (mask(h.shape, config.hidden_dropout_prob) for _ in range(2))
    return mask(scores, config.attention_probs_dropout_prob), *states


def functional(model, config=CONFIG, wrap=None, dtype=None):
    """BERT or DeBERTa, with Polyak's or Anderson's connections, to be compiled whole or captured.

    It never waits for the device, and copies nothing from the host as transformers does to build a
    mask and DeBERTa's distances. `wrap` may compile its parts instead. A BERT that is in training
    mode has dropout, and casts its weights to `dtype` in each call.
    """
    forward, step, mix = (wrap(part) if wrap else part for part in (_layer, _step, _mix))
    encoder, dtype, relative = model.encoder, dtype or model.dtype, None
    connected = config.numbers(len(encoder.layer)) if config else ()
    if hasattr(encoder, "rel_embeddings"):
        longest = model.config.max_position_embeddings
        relative = encoder.get_rel_pos(torch.empty(1, longest, 1, device=model.device))

    def layers():
        return [own if relative is not None else _Bert.of(own, dtype) for own in encoder.layer]

    with torch.no_grad():
        frozen = None if model.training else layers()

    def run(batch):
        h, given = model.embeddings(batch["input_ids"]).to(dtype), batch.get("attention_mask")
        real = torch.ones_like(h[..., :1], dtype=bool) if given is None else given.bool()[..., None]
        mask, positions = None if given is None else real.mT[:, None], {}
        if relative is not None:
            mask, length = (real & real.mT)[:, None], h.shape[1]
            positions["relative_pos"] = relative[..., :length, :length]
            positions["rel_embeddings"] = encoder.get_rel_embedding()
        for number, layer in enumerate(frozen or layers()):
            kept = () if frozen else _dropout_masks(h, model.config)
            x, h, history = h, forward(layer, h, mask, kept, **positions), ([], [], None)
            for _ in range(config.steps if number in connected else 0):
                if config.solver == "polyak":
                    h = step(layer, x, h, mask, real, kept)
                else:
                    y = forward(layer, h, mask, kept, **positions)
                    h, *history = mix(x, h, y, real, *history)
        return h

    return run


def graphed(run):
    """One CUDA graph, for the first batch that it is given."""
    replays, outputs = [], []

    def replay(batch):
        if not replays:
            recorder = Recorder(run(batch).device)
            replays.append(recorder.record(lambda: outputs.append(run(batch))))
        replays[0]()
        return outputs[0]

    return replay
