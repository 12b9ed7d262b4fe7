"""The part of a model from the edited weight up. What lies below it is computed once."""

from abc import ABC, abstractmethod
from collections.abc import Iterable, Sequence

import torch
from torch import Tensor, nn

from imkern.on_transformers.copies import shared_copy
from imkern.on_transformers.live import LiveClassifier
from imkern.on_transformers.modules import named_backend
from imkern.on_transformers.patch import fuse_stock_layers
from imkern.runtime import backends
from imkern.runtime.contract import state_dtype
from imkern.runtime.predict.decisions import Decision, rival_gaps
from imkern.runtime.predict.text_model import Advance, unnoticed
from imkern.tools.warp.linearise.factors import Factors
from imkern.tools.warp.linearise.recorder import PairRecorder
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
    screen: torch.dtype | None = None  # in which a solve may first look at the rows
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
        self._on_kernels = model.dtype.itemsize >= 4  # in 16 bits they round less than the model
        if self._on_kernels:
            fuse_stock_layers(model, backend)
        self._kernels = backends.load(backend, model.device)
        self._backend = named_backend(model) if backend == "auto" else backend
        self._recorder = PairRecorder(model, layer)

    def add(
        self, decisions: Sequence[Decision], advance: Advance = unnoticed, all_views: bool = True
    ) -> tuple[Tensor, Tensor]:
        """Runs more rows through the whole model, and returns their numbers and their logits.

        Without `all_views`, every view of these rows is the model's own.
        """
        rows = len(self.decisions) + torch.arange(len(decisions))
        self.decisions += decisions
        self._windows.add(decisions)
        with torch.no_grad():
            return rows, self._read(rows, advance, all_views)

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

    @torch.enable_grad()
    def factors(self, rows: Tensor, labels: Tensor, rivals: Tensor) -> Factors:
        """The Jacobian of each row's gap to its rival, by one backward pass for each batch."""
        device, dtype = self.weight.device, state_dtype(self.weight.dtype)
        e, v = (torch.empty(0, width, dtype=dtype, device=device) for width in self.weight.shape)
        terms = [(e, v, torch.empty(0, dtype=torch.int64, device=device))]
        with self._recorder.attached():
            for batch in self._batches(rows):
                gaps = view_gaps(self._forward(rows[batch]), labels[batch].to(device))
                total = gaps.gather(1, rivals[batch, None].to(device)).sum()
                owners = torch.tensor(batch)[self._windows.owners(rows[batch])]
                place = owners.to(device).repeat_interleave(self._classifier.head.sides)
                for e, v, owner in self._recorder.backward(total, len(place)):
                    terms.append((e, v, place[owner]))
        e, v, owner = map(torch.cat, zip(*terms, strict=True))
        del terms
        return Factors.gather(e, v, owner, len(rows), self._kernels)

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
