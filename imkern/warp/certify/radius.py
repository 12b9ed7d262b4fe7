"""How far the head's input can move, in L2, before a row's label can change."""

import torch
from torch import Tensor, nn

from imkern.models.classifier import rival_gaps
from imkern.warp.structure import Head, matrix


def spectral_bound(weight: Tensor) -> float:
    """At least ‖W‖₂. Power iteration would give at most."""
    w = weight.detach().cpu().double()
    return float(torch.linalg.eigvalsh(w @ w.T)[-1].clamp(0).sqrt()) * (1 + 1e-9)


def gap_slopes(model: nn.Module, head: Head) -> Tensor:
    """[label, rival]: L ‖C_label − C_rival‖ ‖W‖₂, which bounds how fast that gap can change."""
    c = matrix(model.get_submodule(head.last)).detach().cpu().double()
    slopes = torch.cdist(c, c, compute_mode="donot_use_mm_for_euclid_dist") * head.lipschitz
    if head.first:
        slopes *= spectral_bound(matrix(model.get_submodule(head.first)))
    return slopes.clamp_min(1e-30)


def radii(slopes: Tensor, logits: Tensor, labels: Tensor, cushion: float) -> Tensor:
    """The least over rivals of (gap − cushion) / slope, and 0 if that is negative."""
    return ((rival_gaps(logits, labels) - cushion) / slopes[labels]).amin(1).clamp(0)
