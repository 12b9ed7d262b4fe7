"""A stock layer whose forward pass is a fused IM connection."""

from dataclasses import dataclass
from typing import Any

import torch
from torch import Tensor, nn

from imkern.connection.config import IMConfig
from imkern.connection.op import connect
from imkern.connection.plan import Plan
from imkern.kernels import backends
from imkern.models.families import Family
from imkern.models.layout import Layout, layout_for_layer
from imkern.models.parts import read_parts
from imkern.models.variants import Variant


@dataclass(frozen=True)
class Setup:
    """What `apply` was told, and what it read from the model's config."""

    config: IMConfig
    backend: str
    recompute: bool
    family: Family
    heads: int


def _product_dtype(weight: Tensor) -> torch.dtype:
    device = weight.device.type
    autocast = torch.is_autocast_enabled(device) and weight.dtype != torch.float64
    return torch.get_autocast_dtype(device) if autocast else weight.dtype


class IMLayer(Variant, nn.Module):
    """Mixed into the class of a stock layer, so its parameters, hooks and state_dict stay."""

    im_setup: Setup

    def forward(
        self,
        hidden_states: Tensor,
        attention_mask: object = None,
        *_: Any,
        imkern_layout: Layout | None = None,
        **kwargs: Any,
    ) -> Tensor:
        setup, config, device = self.im_setup, self.im_setup.config, hidden_states.device
        if kwargs.get("cu_seq_lens_q") is not None:
            raise ValueError("IM layers need one sequence in each row, not cu_seq_lens_q.")
        weights, eps, dropouts = read_parts(self, setup.family)
        layout = imkern_layout or layout_for_layer(hidden_states, attention_mask)
        x = layout.pack(hidden_states)

        save = "nothing"
        if torch.is_grad_enabled() and any(t.requires_grad for t in (x, *weights)):
            save = "iterates" if setup.recompute else "everything"
        plan = Plan(
            steps=config.steps,
            solver=config.solver,
            lr=config.lr,
            step_size=config.step_size,
            phi=config.phi,
            backward=config.backward,
            heads=setup.heads,
            attention_eps=eps[0],
            output_eps=eps[1],
            probability_dropout=dropouts[0],
            attention_dropout=dropouts[1],
            output_dropout=dropouts[2],
            backend=backends.resolve(setup.backend, device),
            dtype=_product_dtype(weights[0]),
            save=save,
        )
        seed = torch.randint(2**63 - 1, (1,), device=device) if any(dropouts) else None
        h = connect(x, weights, layout.offsets.to(device), seed, layout.shape[1], plan)
        return layout.unpack(h)

    def extra_repr(self) -> str:
        config = self.im_setup.config
        return f"IM connection: {config.solver}, {config.steps} steps, phi={config.phi}"
