"""The part of a model from the edited weight up. What lies below it is computed once."""

from collections.abc import Callable, Iterator, Sequence
from contextlib import ExitStack, contextmanager
from dataclasses import replace
from typing import Any

import torch
from torch import Tensor, nn

from imkern.kernels import backends
from imkern.kernels.contract import state_dtype
from imkern.models.classifier import Classifier, Tokens, rival_gaps
from imkern.models.copies import shared_copy
from imkern.models.layer import FusedLayer
from imkern.models.patch import fuse_stock_layers, overriding
from imkern.solvers.config import solver_for
from imkern.warp.linearise.factors import Factors
from imkern.warp.linearise.recorder import PairRecorder
from imkern.warp.linearise.unrolling import run_unrolled
from imkern.warp.structure import Structure, matrix

MAX_CACHE_BYTES = 2**31  # of hidden states; past it, the lower layers run every time
_HEAD_ROWS = 4096


class Submodel:
    """It works on a copy of the model, and names rows in the order in which they were added."""

    def __init__(
        self,
        classifier: Classifier,
        structure: Structure,
        layer: str,
        backend: str,
    ) -> None:
        names = list(dict.fromkeys(f"{name}.weight" for name in (layer, structure.linears[-1])))
        model = shared_copy(classifier.model, names)
        self.weights = {name: model.get_parameter(name) for name in names}
        self.weight = matrix(model.get_submodule(layer))
        self.kernels = backends.load(backend, model.device)
        self._original = [classifier.model.get_parameter(name).detach() for name in names]
        self._runner, self._structure = classifier.on(model), structure
        head = structure.head
        self._head = head if head and layer in (head.first, head.last) else None
        self._alone = layer in structure.mixing
        self._below = [] if self._head else structure.below(layer)
        self._tokens: list[Tokens] = []
        self._cache: list[Any] = []
        if model.dtype.itemsize >= 4:  # in 16 bits, the kernels round less than the real model
            fuse_stock_layers(model, backend)
        for module in model.modules():  # however a layer was trained, we need its true derivative
            if isinstance(module, FusedLayer) and (config := module.im_setup.solver.config):
                exact = solver_for(replace(config, backward="unrolled"))
                overriding([module], solver=exact, run=run_unrolled)
        self._recorder = PairRecorder(model, layer)

    def __len__(self) -> int:
        return len(self._tokens)

    @property
    def in_head(self) -> bool:
        """If so, rows cost next to nothing, and each Jacobian has one term."""
        return self._head is not None

    def load(self, weights: Sequence[Tensor]) -> None:
        for weight, value in zip(self.weights.values(), weights, strict=True):
            weight.copy_(value)

    def reset(self) -> None:
        self.load(self._original)

    @torch.no_grad()
    def add(
        self, tokens: Sequence[Tokens], advance: Callable[[int], object] = lambda rows: None
    ) -> Tensor:
        """Takes on more rows, and returns their logits. These whole passes fill the cache."""
        model, first = self._runner.model, len(self._tokens)
        self._tokens += tokens
        self._cache += [None] * len(tokens)
        size = sum(len(one.ids) for one in self._tokens) * model.config.hidden_size
        if size * model.dtype.itemsize > MAX_CACHE_BYTES:
            self._below = []
        order = (first + i for batch in self._runner.batches(tokens) for i in batch)

        def keep(_: nn.Module, inputs: Any, output: Any) -> None:
            kept = inputs[0] if self._head else output[0] if self._structure.tuples else output
            for row, i in zip(kept, order, strict=False):
                self._cache[i] = (row if self._head else row[: len(self._tokens[i].ids)]).clone()

        with ExitStack() as hooks:
            for name in [self._head.entry] if self._head else self._below[-1:]:
                hooks.enter_context(model.get_submodule(name).register_forward_hook(keep))
            return self._runner.unchecked_logits(tokens, advance)

    def _batches(self, rows: list[int], share: float = 1) -> Iterator[list[int]]:
        """Indices into `rows`."""
        if self._head:
            return (b.tolist() for b in torch.arange(len(rows)).split(_HEAD_ROWS) if len(b))
        return self._runner.batches([self._tokens[i] for i in rows], share)

    def _forward(self, rows: list[int]) -> Tensor:
        if self._head:
            return self._head.logits(
                self._runner.model, torch.stack([self._cache[i] for i in rows])
            )
        with self._replaying(rows):
            return self._runner.forward([self._tokens[i] for i in rows])

    @contextmanager
    def _replaying(self, rows: list[int]) -> Iterator[None]:
        """Within the block, each lower block just returns what the last of them once did."""
        blocks = [self._runner.model.get_submodule(name) for name in self._below]
        if blocks:
            hidden = nn.utils.rnn.pad_sequence([self._cache[i] for i in rows], batch_first=True)
            size = self._structure.tuples
            output = (hidden, *[None] * (size - 1)) if size else hidden
        for block in blocks:
            block.forward = lambda *_, **__: output
        try:
            yield
        finally:
            for block in blocks:
                del block.forward

    @torch.no_grad()
    def logits(self, rows: Tensor) -> Tensor:
        """[rows, classes], as fp64 on the CPU."""
        logits = torch.empty(len(rows), len(self._runner.classes.names), dtype=torch.float64)
        for batch in self._batches(rows.tolist()):
            logits[batch] = self._forward(rows[batch].tolist()).cpu().double()
        return logits

    @torch.enable_grad()
    def factors(self, rows: Tensor, labels: Tensor, rivals: Tensor) -> Factors:
        """The Jacobian of each row's gap to its rival, by one backward pass for each batch."""
        device, dtype = self.weight.device, state_dtype(self.weight.dtype)
        e, v = (torch.empty(0, width, dtype=dtype, device=device) for width in self.weight.shape)
        terms = [(e, v, torch.empty(0, dtype=torch.int64, device=device))]
        with self._recorder.attached():
            for batch in self._batches(rows.tolist(), 0 if self._alone else 0.5):
                gaps = rival_gaps(self._forward(rows[batch].tolist()), labels[batch].to(device))
                total = gaps.gather(1, rivals[batch, None].to(device)).sum()
                place = torch.tensor(batch, device=device)
                terms += [
                    (e, v, place[owner]) for e, v, owner in self._recorder.pull(total, len(batch))
                ]
        e, v, owner = map(torch.cat, zip(*terms, strict=True))
        del terms
        return Factors.gather(e, v, owner, len(rows), self.kernels)

    @torch.enable_grad()
    def gradients(self, rows: Tensor, labels: Tensor) -> list[Tensor]:
        """Of the mean cross-entropy, for each of `weights`."""
        weights = [weight.requires_grad_() for weight in self.weights.values()]
        sums = [torch.zeros_like(w, dtype=state_dtype(w.dtype)) for w in weights]
        try:
            for batch in self._batches(rows.tolist(), 0.5):
                logits = self._forward(rows[batch].tolist())
                loss = nn.functional.cross_entropy(
                    logits, labels[batch].to(logits.device), reduction="sum"
                )
                for total, grad in zip(sums, torch.autograd.grad(loss, weights), strict=True):
                    total += grad / len(rows)
        finally:
            for weight in weights:
                weight.requires_grad_(False)
        return sums
