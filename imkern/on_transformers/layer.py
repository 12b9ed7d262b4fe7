"""A transformers layer whose forward pass runs on the kernels, as an IM connection or as it was."""

import warnings
from collections.abc import Callable, Mapping
from dataclasses import dataclass, replace
from typing import Any

import torch
from torch import Tensor, nn

from imkern.errors import ImkernError
from imkern.on_torch.autograd import format1, ops  # noqa: F401
from imkern.on_torch.autograd.layer import Layer
from imkern.on_torch.autograd.memory import must_recompute
from imkern.on_torch.autograd.padded import run_padded
from imkern.on_torch.engine import training
from imkern.on_torch.reference import call_connected
from imkern.on_transformers.layout import Layout, layout_for_layer
from imkern.on_transformers.masks import stock_mask
from imkern.on_transformers.parts import attention_type, read_layer, window
from imkern.on_transformers.relative import read_relative
from imkern.on_transformers.variants import Variant
from imkern.runtime.blocks.block import Packing
from imkern.runtime.contract import Relative
from imkern.runtime.folders.families import Paths, UnfusableError
from imkern.runtime.solvers.solver import STOCK, Solver

# By the kind of positions: what a stock layer takes after its mask, and what it returns after h.
_ARGUMENTS = {
    "rotary": ("position_embeddings",),
    "bias": ("position_bias", "output_attentions"),
    "disentangled": ("query_states", "relative_pos", "rel_embeddings", "output_attentions"),
}
_RESULTS: dict[str, tuple[None, ...]] = {"bias": (), "disentangled": (None,)}


@dataclass(frozen=True)
class Setup:
    """What `apply` or `fuse` was told, and what it read from the model's config."""

    solver: Solver
    backend: str
    recompute: bool | None  # None for what does not fit
    paths: Paths
    heads: int
    earlier: int = 0  # connections below this one
    run: Callable[..., Tensor] = training.run
    run_in_onnx: Callable[..., Tensor] = run_padded
    tables: Callable[..., Relative | None] = read_relative
    eager: bool = False  # whether it is meant to run by autograd, and so needs no warning

    def read(
        self, layer: nn.Module, x: Tensor | None = None, given: Mapping[str, Any] = {}
    ) -> Layer:
        """Given a call's input, and its other arguments by name, it adds any positions' tables."""
        found = read_layer(layer, self.paths, self.heads, self.solver, self.backend)
        relative = None if x is None else self.tables(layer, self.paths, self.heads, x, given)
        return replace(found, relative=relative) if relative else found

    def read_or_warn(
        self, layer: nn.Module, x: Tensor | None = None, given: Mapping[str, Any] = {}
    ) -> Layer | None:
        """Reads the layer. If it has to run by autograd instead, warns and returns None."""
        try:
            return None if self.eager else self.read(layer, x, given)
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
        names = _ARGUMENTS.get(setup.paths.positions, ())
        others = {name: value for name, value in kwargs.items() if name not in names}
        layout = layout_for_layer(x, attention_mask, imkern_layout, others, radius, args)
        given = dict(zip(names, args, strict=False)) | kwargs
        layer = setup.read_or_warn(self, x, given)
        if layer is None:
            if kind and attention_mask is None and imkern_layout is not None:
                attention_mask = stock_mask(self.config, kind, x, layout.real)
            stock, config = super().forward, setup.solver.config
            if config is None:
                return stock(x, attention_mask, *args, **kwargs)
            return call_connected(stock, layout.real, config, x, attention_mask, *args, **kwargs)
        rotary = layer.settings.rotary
        angles = {} if rotary is None else {rotary: given["position_embeddings"]}
        h = self._on_kernels(layer, x, layout, layout.packing(x, angles, bool(layer.relative)))
        rest = _RESULTS.get(setup.paths.positions)
        return h if rest is None else (h, *rest)

    def _on_kernels(self, layer: Layer, x: Tensor, layout: Layout, packing: Packing) -> Tensor:
        setup = self.im_setup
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
