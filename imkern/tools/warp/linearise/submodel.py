"""The part of a model from the edited weight up. What lies below it is computed once."""

from collections.abc import Iterable, Iterator, Sequence
from contextlib import ExitStack
from dataclasses import replace
from itertools import pairwise
from typing import Any

import torch
from torch import Tensor, nn

from imkern.on_transformers.copies import shared_copy
from imkern.on_transformers.layer import FusedLayer
from imkern.on_transformers.live import LiveClassifier, as_array, real_tokens
from imkern.on_transformers.patch import fuse_stock_layers, overriding
from imkern.runtime import backends
from imkern.runtime.contract import state_dtype
from imkern.runtime.engine.request import Request
from imkern.runtime.predict.decisions import Decision, Floats, rival_gaps, spots_of
from imkern.runtime.predict.runner import request_of
from imkern.runtime.predict.text_model import Advance
from imkern.runtime.solvers import solver_for
from imkern.runtime.text.tokenizer import Tokens
from imkern.tools.warp.linearise.factors import Factors
from imkern.tools.warp.linearise.recorder import PairRecorder
from imkern.tools.warp.linearise.split_encoder import SplitEncoder, split_encoder
from imkern.tools.warp.linearise.substitute import substituted
from imkern.tools.warp.linearise.unrolling import run_unrolled
from imkern.tools.warp.linearise.windows import Windows
from imkern.tools.warp.structure import Structure, matrix

MAX_CACHE_BYTES = 2**31  # of hidden states; past it, the lower layers run every time
_HEAD_ROWS = 4096


def view_gaps(logits: Tensor, labels: Tensor) -> Tensor:
    """[rows, views × classes], from [rows, views, classes]."""
    return torch.cat([rival_gaps(view, labels) for view in logits.unbind(1)], 1)


def _in_state(outputs: Tensor) -> Tensor:
    return outputs.to(state_dtype(outputs.dtype))


def tokens_of(request: Request) -> list[Tokens]:
    def part(values: Any, start: int, end: int) -> Any:
        return None if values is None else tuple(values[start:end].tolist())

    return [
        Tokens(part(request.ids, *span), part(request.types, *span))
        for span in pairwise(request.offsets)
    ]


def _sequences(decisions: Iterable[Decision]) -> list[Tokens]:
    return [one for decision in decisions for one in decision.inputs]


class Submodel:
    """Works on a copy of the model. A row is a decision, numbered in the order of `add`.

    Each `served` precision has its own encoder, which gives the head slightly different vectors.
    So for an edit in the head, a row has several *views*: the model's own, then one for each
    precision. The row's gaps are those of all its views, side by side.
    """

    def __init__(
        self,
        classifier: LiveClassifier,
        structure: Structure,
        layer: str,
        backend: str,
        served: Sequence[str] = (),
    ) -> None:
        names = list(dict.fromkeys(f"{name}.weight" for name in (layer, structure.linears[-1])))
        model = shared_copy(classifier.model, names)
        self.weights = {name: model.get_parameter(name) for name in names}
        self.weight = matrix(model.get_submodule(layer))
        self.kernels = backends.load(backend, model.device)
        self._original = [classifier.model.get_parameter(name).detach() for name in names]
        self._runner, self._structure, self._layer = classifier.on(model), structure, layer
        head = structure.head
        self._head = head if head and head.direct and layer in (head.first, head.last) else None
        self._alone = layer in structure.shared_input
        self._below = [] if self._head else structure.below(layer)
        self._decisions: list[Decision] = []
        self._spots, self._windows = spots_of([]), Windows(classifier.head)
        self._vectors: Tensor | None = None  # [windows, views, sides, width]: the head's inputs
        self._hidden: dict[Tokens, Tensor] = {}  # the output of the blocks below
        frozen = (classifier.frozen(one, backend) for one in served if self._head)
        self._served = [one.on(one.model.with_head_on_top()) for one in frozen]
        self._split: SplitEncoder | None = None
        if model.dtype.itemsize >= 4:  # in 16 bits, the kernels round less than the real model
            fuse_stock_layers(model, backend)
            self._split = split_encoder(model, None if self._head else len(self._below), backend)
        for module in model.modules():  # however a layer was trained, we need its true derivative
            if isinstance(module, FusedLayer) and (config := module.im_setup.solver.config):
                exact = solver_for(replace(config, backward="unrolled"))
                overriding([module], solver=exact, recompute=True, run=run_unrolled)
        self._recorder = PairRecorder(model, layer)

    def __len__(self) -> int:
        return len(self._decisions)

    @property
    def in_head(self) -> bool:
        """Whether the edit is in the head, where rows are cheap and a Jacobian has one term."""
        return self._head is not None

    @property
    def on_frozen(self) -> bool:
        """Whether the layers below the edit ran as a frozen encoder."""
        return self._split is not None

    @property
    def passes(self) -> int:
        """How many passes `add` makes over its rows."""
        return 1 + len(self._served)

    def load(self, weights: Sequence[Tensor]) -> None:
        for weight, value in zip(self.weights.values(), weights, strict=True):
            weight.copy_(value)

    def reset(self) -> None:
        self.load(self._original)

    @torch.no_grad()
    def add(
        self,
        decisions: Sequence[Decision],
        advance: Advance = lambda done: None,
        views: bool = True,
    ) -> Tensor:
        """Runs more rows through the whole model, fills the cache, and returns their logits.

        If `views` is False, the served precisions do not run, and get the model's own vectors.
        """
        first = len(self)
        self._decisions += decisions
        self._spots, windows = spots_of(self._decisions), self._windows.add(decisions)
        if not self._head:
            return self._add_below(decisions, advance)
        own = self._runner.on(self._split.model(None)) if self._split else self._runner
        found = [self._head_inputs(own, windows, advance)]
        for served in self._served:
            found.append(self._head_inputs(served, windows, advance) if views else found[0])
        new = torch.stack(found, 1).to(self.weight)
        self._vectors = new if self._vectors is None else torch.cat([self._vectors, new])
        return self.logits(torch.arange(first, len(self)))

    def _head_inputs(
        self, runner: LiveClassifier, decisions: Sequence[Decision], advance: Advance
    ) -> Tensor:
        assert self._head
        entry, seen = runner.model.get_submodule(self._head.entry), list[Tensor]()

        def run(request: Request) -> Floats:
            runner.runner(request)
            inputs = as_array(seen.pop())
            return inputs[real_tokens(runner.model, request)] if inputs.ndim == 3 else inputs

        with entry.register_forward_pre_hook(lambda _, inputs: seen.append(inputs[0])):
            return torch.from_numpy(runner.read(decisions, run, matrix(entry).shape[1], advance))

    def _add_below(self, decisions: Sequence[Decision], advance: Advance) -> Tensor:
        model, seen = self._runner.model, []
        new = [one for one in dict.fromkeys(_sequences(decisions)) if one not in self._hidden]
        size = sum(len(one.ids) for one in (*self._hidden, *new)) * model.config.hidden_size
        if size * model.dtype.itemsize > MAX_CACHE_BYTES:
            self._below, self._hidden = [], {}
        kept = new if self._below else []
        lengths = [len(one.ids) for one in kept]
        store = self.weight.new_zeros(sum(lengths), model.config.hidden_size)
        slots = dict(zip(kept, store.split(lengths), strict=True))

        def hook(_: nn.Module, inputs: Any, output: Any) -> None:
            seen.append(output[0] if self._structure.tuple_length else output)

        runner, hooked = self._runner, self._below[-1:]
        if self._split:
            runner, hooked = runner.on(self._split.model(seen.append if self._below else None)), []

        def run(request: Request) -> Floats:
            outputs = runner.runner(request)
            for one, hidden in zip(tokens_of(request), seen.pop() if seen else (), strict=False):
                if one in slots:
                    slots[one].copy_(hidden[: len(one.ids)])
            return outputs

        with ExitStack() as hooks:
            for name in hooked:
                hooks.enter_context(model.get_submodule(name).register_forward_hook(hook))
            outputs = runner.outputs(decisions, advance, run)
        runner.shard.merged(store)
        self._hidden |= slots
        return torch.from_numpy(runner.head.logits(outputs, spots_of(decisions)))

    def _batches(self, rows: Tensor, share: float = 1) -> Iterator[list[int]]:
        """Batches of indices into `rows`. `share` scales their size."""
        if self._head:
            return (b.tolist() for b in torch.arange(len(rows)).split(_HEAD_ROWS) if len(b))
        longest = [self._decisions[i].longest for i in rows.tolist()]
        return self._runner.batches(longest, share / self._runner.head.sides)

    def head_inputs(self, rows: Tensor) -> Tensor:
        """[windows, views, sides, width]: what the edited Linear of the head is given."""
        assert self._head
        assert self._vectors is not None
        vectors, first = self._vectors[self._windows.of(rows)], self._head.first
        if first and self._layer != first:
            return self._head.activation(self._runner.model.get_submodule(first)(vectors))
        return vectors

    def edited(self, inputs: Tensor) -> Tensor:
        return torch.as_tensor(self._runner.model.get_submodule(self._layer)(inputs))

    def above(self, outputs: Tensor, rows: Tensor) -> Tensor:
        """[rows, views, classes]: the logits, from that Linear's outputs."""
        assert self._head
        if self._layer != self._head.last:
            last = self._runner.model.get_submodule(self._head.last)
            outputs = last(self._head.activation(outputs))
        spots, views = self._spots[rows[self._windows.owners(rows)].numpy()], outputs.shape[1]
        logits = self._runner.head.logits(_in_state(outputs.flatten(0, 1)), spots.repeat(views))
        return self._windows.highest(torch.unflatten(logits, 0, (-1, views)), rows)

    def _forward(self, rows: Tensor) -> Tensor:
        """[rows, views, classes], for one batch."""
        if self._head:
            return self.above(self.edited(self.head_inputs(rows)), rows)
        runner, sides = self._runner, self._runner.head.sides
        spots = self._spots[rows[self._windows.owners(rows)].numpy()]
        tokens = _sequences(self._decisions[i] for i in rows.tolist())
        outputs = _in_state(self._from_cache(tokens))
        if runner.head.per_token:
            outputs = outputs[request_of(tokens).offsets[:-1] + spots]
        logits = runner.head.logits(outputs.unflatten(0, (-1, sides)), spots)
        return self._windows.highest(logits[:, None], rows)

    def _from_cache(self, tokens: Sequence[Tokens]) -> Tensor:
        """A forward pass in which the blocks below the edit return their cached output."""
        if not self._below:
            return self._runner.forward(tokens)
        hidden = nn.utils.rnn.pad_sequence([self._hidden[t] for t in tokens], batch_first=True)
        size = self._structure.tuple_length
        output = (hidden, *[None] * (size - 1)) if size else hidden
        with substituted(self._runner.model, self._below, lambda *_, **__: output):
            return self._runner.forward(tokens)

    @torch.no_grad()
    def views(self, rows: Tensor) -> Tensor:
        """[rows, views, classes]: their logits, as fp64 on the CPU."""
        runner = self._runner.alone()
        if self._head:
            return (
                torch.cat([self._forward(part) for part in rows.split(_HEAD_ROWS)]).cpu().double()
            )
        outputs = runner.outputs(
            [self._decisions[i] for i in rows.tolist()],
            run=lambda request: as_array(self._from_cache(tokens_of(request))),
        )
        return torch.from_numpy(runner.head.logits(outputs, self._spots[rows.numpy()]))[:, None]

    def logits(self, rows: Tensor) -> Tensor:
        """[rows, classes], in the model's own view."""
        return self.views(rows)[:, 0]

    def gaps(self, rows: Tensor, labels: Tensor) -> Tensor:
        """[rows, views × classes]: the gap to each rival, in each view."""
        return view_gaps(self.views(rows), labels)

    @torch.enable_grad()
    def factors(self, rows: Tensor, labels: Tensor, rivals: Tensor) -> Factors:
        """The Jacobian of each row's gap to its rival, by one backward pass for each batch."""
        device, dtype = self.weight.device, state_dtype(self.weight.dtype)
        e, v = (torch.empty(0, width, dtype=dtype, device=device) for width in self.weight.shape)
        terms = [(e, v, torch.empty(0, dtype=torch.int64, device=device))]
        sides = self._runner.head.sides
        with self._recorder.attached():
            for batch in self._batches(rows, 0 if self._alone else 0.5):
                gaps = view_gaps(self._forward(rows[batch]), labels[batch].to(device))
                total = gaps.gather(1, rivals[batch, None].to(device)).sum()
                owners = torch.tensor(batch)[self._windows.owners(rows[batch])]
                place = owners.to(device).repeat_interleave(sides)
                for e, v, owner in self._recorder.backward(total, len(place)):
                    terms.append((e, v, place[owner]))
        e, v, owner = map(torch.cat, zip(*terms, strict=True))
        del terms
        return Factors.gather(e, v, owner, len(rows), self.kernels)

    @torch.enable_grad()
    def gradients(self, rows: Tensor, labels: Tensor) -> list[Tensor]:
        """The gradient of the mean cross-entropy for each of `weights`."""
        weights = [weight.requires_grad_() for weight in self.weights.values()]
        sums = [torch.zeros_like(w, dtype=state_dtype(w.dtype)) for w in weights]
        try:
            for batch in self._batches(rows, 0.5):
                logits = self._forward(rows[batch])[:, 0]
                loss = nn.functional.cross_entropy(
                    logits, labels[batch].to(logits.device), reduction="sum"
                )
                for total, grad in zip(sums, torch.autograd.grad(loss, weights), strict=True):
                    total += grad / len(rows)
        finally:
            for weight in weights:
                weight.requires_grad_(False)
        return sums
