"""What a good engineer would try in place of imkern. Each maps a batch to the last hidden state."""

import torch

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


def _layer(layer, x, mask, **positions):
    y = layer(x, mask, **positions)
    return y[0] if isinstance(y, tuple) else y


def _step(layer, x, h, mask, real):
    y, pull = torch.func.vjp(lambda at: layer(at, mask), h)
    r = (2 * h - x - y) * real
    g = 2 * (2 * r - pull(r)[0])
    squares, steepness = (t.square().sum((1, 2), keepdim=True) for t in (r, g))
    size = (squares / steepness.clamp(min=STEEPNESS_FLOOR)).clamp(max=CONFIG.lr)
    return h - size.to(g.dtype) * g


def _mix(x, h, y, real, rs, zs):
    """Anderson's next h, and the history."""
    r = ((2 * h - x - y) * real).flatten(1).to(state_dtype(h.dtype))
    rs, zs = [*rs, r][-MEMORY:], [*zs, h.flatten(1) - r / 2][-MEMORY:]
    stacked = torch.stack(rs, 1)
    mixed = _weights(stacked @ stacked.mT)[:, None] @ torch.stack(zs, 1)
    return mixed.view_as(h).to(h.dtype), rs, zs


def functional(model, config=CONFIG, wrap=None):
    """BERT or DeBERTa, with Polyak's or Anderson's connections, in a form that can be captured.

    It never waits for the device. It also copies nothing from the host after its first call, as
    transformers does to build a mask and DeBERTa's distances. `wrap` may compile its parts.
    """
    forward, step, mix = (wrap(part) if wrap else part for part in (_layer, _step, _mix))
    encoder, distances = model.encoder, {}
    connected = config.numbers(len(encoder.layer)) if config else ()

    def run(batch):
        h, given, positions = model.embeddings(batch["input_ids"]), batch.get("attention_mask"), {}
        real = torch.ones_like(h[..., :1], dtype=bool) if given is None else given.bool()[..., None]
        mask = None if given is None else real.mT[:, None]
        if hasattr(encoder, "rel_embeddings"):
            if (length := h.shape[1]) not in distances:
                distances[length] = encoder.get_rel_pos(h)
            mask, positions["relative_pos"] = (real & real.mT)[:, None], distances[length]
            positions["rel_embeddings"] = encoder.get_rel_embedding()
        for number, layer in enumerate(encoder.layer):
            x, h, history = h, forward(layer, h, mask, **positions), ([], [])
            for _ in range(config.steps if number in connected else 0):
                if config.solver == "polyak":
                    h = step(layer, x, h, mask, real)
                else:
                    h, *history = mix(x, h, forward(layer, h, mask, **positions), real, *history)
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
