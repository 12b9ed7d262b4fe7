"""How far each step of the inner loop gets."""

import statistics

import torch
from torch import Tensor
from transformers import PreTrainedModel

from imkern.solvers.config import IMConfig
from imkern.tasks.diagnosis.probe import Probe, Tokens, embed, inputs, probes


def residual_curve(probe: Probe, at: Tokens, config: IMConfig) -> list[float]:
    """‖r‖ at the start and after each step, over ‖r‖ at the start, for the median sequence."""
    solver = probe.solver(at, config)
    norms = torch.stack([at.norms(solver.residual(h)) for h in solver.iterates()])
    ratios = (norms / norms[0].clamp_min(1e-30)).nan_to_num(torch.inf, torch.inf)
    curve: list[float] = ratios.median(1).values.tolist()
    return curve


@torch.no_grad()
def residual_ratio(model: PreTrainedModel, batch: dict[str, Tensor]) -> float | None:
    """What the model's own steps leave of the residual, in its median IM layer."""
    stack = probes(model)
    if not any(probe.own and probe.own.steps for probe in stack):
        return None
    walk = inputs(stack, embed(model, batch))
    return statistics.median(residual_curve(p, at, p.own)[-1] for p, at in walk if p.own)
