"""How far rounding may move a gap, and how far the head's input may move before a label changes."""

import torch
from torch import Tensor

from imkern.on_transformers.live import LiveClassifier
from imkern.runtime.predict.decisions import rival_gaps
from imkern.runtime.predict.encoder import Indices
from imkern.tools.warp.structure import HeadLayers, matrix


def cushion(dtype: torch.dtype, *values: Tensor) -> float:
    """How far a gap may move in other batches and on other hardware, for logits like `values`."""
    largest = max(float(tensor.abs().max()) for tensor in values)
    return max(1e-3, 4 * torch.finfo(dtype).eps * largest)


def spectral_bound(weight: Tensor) -> float:
    """An upper bound on ‖W‖₂. Power iteration would give a lower bound."""
    w = weight.detach().cpu().double()
    return float(torch.linalg.eigvalsh(w @ w.T)[-1].clamp(0).sqrt()) * (1 + 1e-9)


def gap_slopes(
    classifier: LiveClassifier, layers: HeadLayers, spots: Indices, labels: Tensor
) -> Tensor:
    """[rows, rivals]: L ‖C_label − C_rival‖ ‖W‖₂, which bounds how fast that gap can change."""
    model = classifier.model
    c = matrix(model.get_submodule(layers.last)).detach().cpu().double()
    slopes = torch.from_numpy(classifier.head.slopes(c.numpy(), spots, labels.numpy()))
    slopes *= layers.lipschitz
    if layers.first:
        slopes *= spectral_bound(matrix(model.get_submodule(layers.first)))
    return slopes.clamp_min(1e-30)


def radii(slopes: Tensor, logits: Tensor, labels: Tensor, cushion: float) -> Tensor:
    """The least over rivals of (gap − cushion) / slope, and 0 if that is negative."""
    return ((rival_gaps(logits, labels) - cushion) / slopes).amin(1).clamp(0)
