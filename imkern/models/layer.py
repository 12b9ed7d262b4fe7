"""A stock layer whose forward pass is an IM connection."""

import warnings
from collections.abc import Callable
from dataclasses import dataclass
from typing import Any

import torch
from torch import Tensor, nn

from imkern.connection.op import connect
from imkern.connection.padded import connect_padded
from imkern.connection.plan import Plan
from imkern.models.families import Paths
from imkern.models.layout import Layout, layout_for_layer
from imkern.models.parts import Parts, UnfusableError, read_parts
from imkern.models.variants import Variant
from imkern.reference import call_connected
from imkern.solvers.config import IMConfig


@dataclass(frozen=True)
class Setup:
    """What `apply` was told, and what it read from the model's config."""

    config: IMConfig
    backend: str
    recompute: bool
    paths: Paths | None
    heads: int
    connect: Callable[..., Tensor] = connect  # WARP puts in one that records

    def fusable_parts(self, layer: nn.Module) -> Parts | None:
        """None, with a warning, if the layer has to run by autograd instead."""
        try:
            return read_parts(layer, self.paths)
        except UnfusableError as error:
            problem = f"imkern cannot fuse a {type(layer).__name__}: {error}."
        if self.backend != "auto":
            raise ValueError(f"{problem} With backend='auto' it would run by eager autograd.")
        warnings.warn(
            f"{problem} It runs by eager autograd, which is slower.", RuntimeWarning, stacklevel=1
        )
        return None

    def plan(self, parts: Parts, x: Tensor) -> Plan:
        config, save = self.config, "nothing"
        if torch.is_grad_enabled() and any(t.requires_grad for t in (x, *parts.weights)):
            save = "iterates" if self.recompute else "everything"
        autocast = (
            not x.is_meta
            and torch.is_autocast_enabled(x.device.type)
            and parts.dtype != torch.float64
        )
        return Plan(
            steps=config.steps,
            solver=config.solver,
            lr=config.lr,
            step_size=config.step_size,
            phi=config.phi,
            backward=config.backward,
            tol=config.tol or 0.0,
            heads=self.heads,
            attention_eps=parts.eps[0],
            output_eps=parts.eps[1],
            probability_dropout=parts.dropouts[0],
            attention_dropout=parts.dropouts[1],
            output_dropout=parts.dropouts[2],
            backend=self.backend,
            dtype=torch.get_autocast_dtype(x.device.type) if autocast else parts.dtype,
            save=save,
        )


class IMLayer(Variant, nn.Module):
    """Mixed into the class of a stock layer, so its parameters, hooks and state_dict stay."""

    im_setup: Setup

    def forward(
        self,
        hidden_states: Tensor,
        attention_mask: object = None,
        *args: Any,
        imkern_layout: Layout | None = None,
        **kwargs: Any,
    ) -> Any:
        setup, x = self.im_setup, hidden_states
        layout = layout_for_layer(x, attention_mask, imkern_layout, kwargs)
        parts = setup.fusable_parts(self)
        if parts is None:
            stock = super().forward
            return call_connected(
                stock, layout.real, setup.config, x, attention_mask, *args, **kwargs
            )
        plan = setup.plan(parts, x)
        if torch.onnx.is_in_onnx_export():
            return connect_padded(x, parts.weights, layout.real, plan)
        seed = torch.randint(2**63 - 1, (1,), device=x.device) if max(parts.dropouts) > 0 else None
        h = setup.connect(layout.pack(x), parts.weights, layout.offsets(x), seed, x.shape[1], plan)
        return layout.unpack(h, x.shape)

    def extra_repr(self) -> str:
        config = self.im_setup.config
        return f"IM connection: {config.solver}, {config.steps} steps, phi={config.phi}"
