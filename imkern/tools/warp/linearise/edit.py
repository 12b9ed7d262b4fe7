"""The part of a model from the edited weight up. What lies below it is computed once."""

from abc import ABC, abstractmethod
from collections.abc import Iterable, Iterator, Sequence
from contextlib import ExitStack

import torch
from torch import Tensor, nn

from imkern.on_transformers.copies import shared_copy
from imkern.on_transformers.live import LiveClassifier
from imkern.on_transformers.modules import named_backend
from imkern.runtime import backends
from imkern.runtime.contract import state_dtype
from imkern.runtime.predict.decisions import Decision, rival_gaps
from imkern.runtime.predict.text_model import Advance, unnoticed
from imkern.tools.warp.linearise.factors import Factors
from imkern.tools.warp.linearise.recorder import PairRecorder, Terms
from imkern.tools.warp.linearise.windows import Windows
from imkern.tools.warp.structure import Structure, matrix


def view_gaps(logits: Tensor, labels: Tensor) -> Tensor:
    """[rows, views × classes], from [rows, views, classes]."""
    return torch.cat([rival_gaps(view, labels) for view in logits.unbind(1)], 1)


class Edit(ABC):
    """Works on a copy of the model. A row is a decision, numbered in the order of `add`.

    A row has logits in one or more *views*, of which the first is the model's own. Its gaps are
    those of all its views, side by side.
    """

    view_count = 1
    stands_for_model = False  # whether a check may take its logits for rows far from their margins
    screens = False  # whether a solve may pass over rows that are far from their margins
    rough_dtype: torch.dtype | None = None  # of the products within `roughly`
    batch_rows: int  # whose Jacobians are cheap to hold at once

    def __init__(
        self, classifier: LiveClassifier, structure: Structure, layer: str, backend: str
    ) -> None:
        names = list(dict.fromkeys(f"{name}.weight" for name in (layer, structure.linears[-1])))
        model = shared_copy(classifier.model, names)
        self.weights = {name: model.get_parameter(name) for name in names}
        self.weight = matrix(model.get_submodule(layer))
        self.decisions: list[Decision] = []
        self._original = [classifier.model.get_parameter(name).detach() for name in names]
        self._classifier, self._windows = classifier.on(model), Windows(classifier.head)
        self._rounds_like_kernels = model.dtype.itemsize >= 4  # in 16 bits they round less
        self._kernels = backends.load(backend, model.device)
        self._backend = named_backend(model) if backend == "auto" else backend
        self._layer = layer

    def add(
        self, decisions: Sequence[Decision], advance: Advance = unnoticed, all_views: bool = True
    ) -> tuple[Tensor, Tensor]:
        """Runs more rows through the whole model, and returns their numbers and their logits.

        Without `all_views`, every view of these rows is the model's own.
        """
        rows = self._numbered(decisions)
        with torch.no_grad():
            return rows, self._read(rows, advance, all_views)

    def _numbered(self, decisions: Sequence[Decision]) -> Tensor:
        rows = len(self.decisions) + torch.arange(len(decisions))
        self.decisions += decisions
        self._windows.add(decisions)
        return rows

    def roughly(self) -> ExitStack:
        """Until the result is left, passes run on the kernels with products in `rough_dtype`."""
        return ExitStack()

    def for_estimates(self) -> ExitStack:
        """`roughly`, for Jacobians that need not be exact. In fp16 they would underflow."""
        return self.roughly() if self.rough_dtype == torch.bfloat16 else ExitStack()

    @abstractmethod
    def _read(self, rows: Tensor, advance: Advance, all_views: bool) -> Tensor:
        """Keeps what lies below the edit for these new rows, and returns their logits."""

    @abstractmethod
    def _forward(self, rows: Tensor) -> Tensor:
        """[rows, views, classes], for one batch and with gradients."""

    @abstractmethod
    def _batches(self, rows: Tensor) -> Iterable[list[int]]:
        """Indices into `rows`, for passes that keep their activations."""

    @abstractmethod
    def views(self, rows: Tensor) -> Tensor:
        """[rows, views, classes]: their logits, as fp64 on the CPU."""

    @abstractmethod
    def affordable(self, rows: Tensor) -> Tensor:
        """As many of the first rows as a sample of Jacobians may have."""

    def load(self, weights: Iterable[Tensor]) -> None:
        for weight, value in zip(self.weights.values(), weights, strict=True):
            weight.copy_(value)

    def reset(self) -> None:
        self.load(self._original)

    def logits(self, rows: Tensor) -> Tensor:
        """[rows, classes], in the model's own view."""
        return self.views(rows)[:, 0]

    def gaps(self, rows: Tensor, labels: Tensor) -> Tensor:
        """[rows, views × classes]: the gap to each rival, in each view."""
        return view_gaps(self.views(rows), labels)

    def factors(self, rows: Tensor, labels: Tensor, rivals: Tensor) -> Factors:
        """The Jacobian of each row's gap to its rival, by one backward pass for each batch."""
        recorder = PairRecorder(self._classifier.model, [self._layer])
        with recorder.attached():
            terms = [own for _, own in self._terms(recorder, rows, labels, rivals)]
        return self._gathered(self._layer, terms, len(rows))

    @torch.enable_grad()
    def _terms(
        self, recorder: PairRecorder, rows: Tensor, labels: Tensor, rivals: Tensor
    ) -> Iterator[tuple[str, Terms]]:
        device = self.weight.device
        for batch in self._batches(rows):
            gaps = view_gaps(self._forward(rows[batch]), labels[batch].to(device))
            total = gaps.gather(1, rivals[batch, None].to(device)).sum()
            owners = torch.tensor(batch)[self._windows.owners(rows[batch])]
            place = owners.to(device).repeat_interleave(self._classifier.head.sides)
            for layer, (e, v, owner) in recorder.backward(total, len(place)):
                yield layer, (e, v, place[owner])

    def _gathered(self, layer: str, terms: list[Terms], count: int) -> Factors:
        """It empties `terms`, which frees them."""
        weight = matrix(self._classifier.model.get_submodule(layer))
        e, v = (weight.new_empty(0, n, dtype=state_dtype(weight.dtype)) for n in weight.shape)
        none = e, v, weight.new_empty(0, dtype=torch.int64)
        e, v, owner = map(torch.cat, zip(none, *terms, strict=True))
        terms.clear()
        return Factors.gather(e, v, owner, count, self._kernels)

    @torch.enable_grad()
    def gradients(self, rows: Tensor, labels: Tensor) -> list[Tensor]:
        """The gradient of the mean cross-entropy for each of `weights`."""
        weights = [weight.requires_grad_() for weight in self.weights.values()]
        sums = [torch.zeros_like(weight, dtype=state_dtype(weight.dtype)) for weight in weights]
        for batch in self._batches(rows):
            logits, truth = self._forward(rows[batch])[:, 0], labels[batch].to(self.weight.device)
            loss = nn.functional.cross_entropy(logits, truth, reduction="sum")
            for total, grad in zip(sums, torch.autograd.grad(loss, weights), strict=True):
                total += grad / len(rows)
        for weight in weights:
            weight.requires_grad_(False)
        return sums
