"""How far each step of the inner loop gets."""

import statistics

import torch
from torch import Tensor
from transformers import PreTrainedModel

from imkern.on_torch.autograd.layer import Layer
from imkern.on_transformers.sync import connections
from imkern.runtime.solvers import SOLVERS
from imkern.runtime.solvers.config import IMConfig
from imkern.tools.diagnosis.probe import Activations, embed, inputs, read_layers


def residual_curve(layer: Layer, at: Activations, config: IMConfig) -> list[float]:
    """‖r‖ at the start and after each step, over ‖r‖ at the start, for the median sequence."""
    equation = at.equation(layer, config)
    iterates = SOLVERS[config.solver](config).steps(equation, equation.start(keep=False)[0])
    norms = torch.stack([at.norms(equation.residual(h.state)) for h in iterates])
    ratios = (norms / norms[0].clamp_min(1e-30)).nan_to_num(torch.inf, torch.inf)
    curve: list[float] = ratios.median(1).values.tolist()
    return curve


@torch.no_grad()
def residual_ratio(model: PreTrainedModel, batch: dict[str, Tensor]) -> float | None:
    """The share of the residual that the model's own steps leave, in its median IM layer."""
    if not any(config.steps for config in connections(model).values()):
        return None
    walk = inputs(read_layers(model), embed(model, batch))
    return statistics.median(
        residual_curve(layer, at, own)[-1] for layer, at in walk if (own := layer.solver.config)
    )
