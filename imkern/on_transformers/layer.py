"""A transformers layer whose forward pass runs on the kernels, as an IM connection or as it was."""

import warnings
from collections.abc import Callable
from dataclasses import dataclass
from typing import Any

import torch
from torch import Tensor, nn

from imkern.errors import ImkernError
from imkern.on_torch.autograd import format1, ops  # noqa: F401
from imkern.on_torch.autograd.layer import Layer
from imkern.on_torch.autograd.memory import must_recompute
from imkern.on_torch.autograd.padded import run_padded
from imkern.on_torch.reference import call_connected
from imkern.on_transformers.layout import Layout, layout_for_layer
from imkern.on_transformers.masks import stock_mask
from imkern.on_transformers.parts import attention_type, read_layer, window
from imkern.on_transformers.variants import Variant
from imkern.runtime.folders.families import Paths, UnfusableError
from imkern.runtime.solvers.solver import STOCK, Solver


@dataclass(frozen=True)
class Setup:
    """What `apply` was told, and what it read from the model's config."""

    solver: Solver
    backend: str
    recompute: bool | None  # None for what does not fit
    paths: Paths
    heads: int
    earlier: int = 0  # connections below this one
    run: Callable[..., Tensor] = ops.run
    run_in_onnx: Callable[..., Tensor] = run_padded

    def read(self, layer: nn.Module) -> Layer:
        return read_layer(layer, self.paths, self.heads, self.solver, self.backend)

    def read_or_warn(self, layer: nn.Module) -> Layer | None:
        """Reads the layer. If it has to run by autograd instead, warns and returns None."""
        try:
            return self.read(layer)
        except UnfusableError as error:
            problem = f"imkern cannot fuse a {type(layer).__name__}: {error}."
        if self.backend != "auto":
            raise ImkernError(f"{problem} With backend='auto' it would run by eager autograd.")
        warnings.warn(
            f"{problem} It runs by eager autograd, which is slower.", RuntimeWarning, stacklevel=1
        )
        return None


class FusedLayer(Variant, nn.Module):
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
        radius, kind = window(self, setup.paths), attention_type(self, setup.paths)
        layout = layout_for_layer(x, attention_mask, imkern_layout, kwargs, radius, args)
        layer = setup.read_or_warn(self)
        if layer is None:
            if kind and attention_mask is None and imkern_layout is not None:
                attention_mask = stock_mask(self.config, kind, x, layout.real)
            stock, config = super().forward, setup.solver.config
            if config is None:
                return stock(x, attention_mask, *args, **kwargs)
            return call_connected(stock, layout.real, config, x, attention_mask, *args, **kwargs)
        angles = {kind: args[0] if args else kwargs["position_embeddings"]} if kind else {}
        packing = layout.packing(x, angles)
        if torch.onnx.is_in_onnx_export():
            return setup.run_in_onnx(layer, x, layout.real, packing)
        rows, recompute = layout.pack(x), setup.recompute
        if recompute is None:
            recompute = must_recompute(layer, rows, setup.earlier)
        return layout.unpack(setup.run(layer, rows, packing, recompute=recompute), x.shape)

    def extra_repr(self) -> str:
        if (config := self.im_setup.solver.config) is None:
            return "fused"
        return f"IM connection: {config.solver}, steps={config.steps}, phi={config.phi}"


def solver_of(module: nn.Module) -> Solver:
    return module.im_setup.solver if isinstance(module, FusedLayer) else STOCK
