"""How far the head's input can move, in L2, before a row's label can change."""

import torch
from torch import Tensor, nn

from imkern.models.classifier import rival_gaps
from imkern.warp.structure import Head, matrix


def spectral_bound(weight: Tensor) -> float:
    """At least ‖W‖₂. Power iteration would give at most."""
    w = weight.detach().cpu().double()
    return float(torch.linalg.eigvalsh(w @ w.T)[-1].clamp(0).sqrt()) * (1 + 1e-9)


def radii(model: nn.Module, head: Head, logits: Tensor, labels: Tensor, slack: float = 0) -> Tensor:
    """The least over rivals of gap / (L ‖C_label − C_rival‖ ‖W‖₂), and 0 for a wrong row.

    `slack` is added to each gap.
    """
    c = matrix(model.get_submodule(head.last)).detach().cpu().double()
    slope = torch.cdist(c, c, compute_mode="donot_use_mm_for_euclid_dist") * head.lipschitz
    if head.first:
        slope *= spectral_bound(matrix(model.get_submodule(head.first)))
    reach = (rival_gaps(logits, labels) + slack) / slope[labels].clamp_min(1e-30)
    return reach.amin(1).clamp(0)
