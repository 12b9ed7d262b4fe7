"""Every Linear's Jacobians, from one backward pass over the rows."""

from collections.abc import Iterator, Sequence

import torch
from torch import Tensor

from imkern.on_transformers.live import LiveClassifier
from imkern.runtime.predict.decisions import Decision
from imkern.tools.warp.linearise.factors import Factors
from imkern.tools.warp.linearise.inner_edit import InnerEdit
from imkern.tools.warp.linearise.recorder import PairRecorder, Terms
from imkern.tools.warp.structure import Structure

_MOST_TERMS = 16  # for each row and Linear, so that memory does not grow with the texts' length


class Survey(InnerEdit):
    """Its Jacobians are only good enough to compare the layers by.

    Each keeps its largest terms. DeBERTa's queries and keys lack those of its positions.
    """

    def __init__(self, classifier: LiveClassifier, structure: Structure, backend: str) -> None:
        super().__init__(classifier, structure, structure.linears[0], backend)
        self._shared_input = structure.shared_input

    def jacobians(
        self, layers: Sequence[str], decisions: Sequence[Decision], labels: Tensor, rivals: Tensor
    ) -> Iterator[tuple[str, Factors]]:
        recorder = PairRecorder(self._classifier.model, layers)
        alone = bool(self._shared_input.intersection(layers) - recorder.on_kernels.keys())
        self._share = 0 if alone else 0.5 / self._classifier.head.sides
        found: dict[str, list[Terms]] = {layer: [] for layer in layers}
        with recorder.attached(positions=alone), self.for_estimates():
            for layer, terms in self._terms(recorder, self._numbered(decisions), labels, rivals):
                found[layer].append(_largest(*terms))
        for layer in layers:
            yield layer, self._gathered(layer, found.pop(layer), len(decisions))


def _largest(e: Tensor, v: Tensor, owner: Tensor) -> Terms:
    order = (e.norm(dim=1) * v.norm(dim=1)).argsort(descending=True, stable=True)
    owners, by_owner = owner[order].sort(stable=True)
    place = torch.arange(len(owners), device=e.device) - torch.searchsorted(owners, owners)
    kept = order[by_owner[place < _MOST_TERMS]]
    return e[kept], v[kept], owner[kept]
