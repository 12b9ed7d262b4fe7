"""`IMConnection`, for a module of the user's own."""

from typing import Any

from torch import Tensor, nn

from imkern.errors import ImkernError
from imkern.on_torch.reference import call_connected
from imkern.runtime.solvers.config import IMConfig, config_or_default


class IMConnection(nn.Module):
    """An IM connection around any module that keeps its input's shape.

    It runs by autograd, not on the fused kernels, and calls `module` once for each step: buffers
    that a call updates, such as BatchNorm's, are updated that often.

    Args:
        module: Takes [batch, ...] as its first argument. Each entry of a batch is solved alone.
        config: The settings, with `layers` left as None.
    """

    def __init__(self, module: nn.Module, config: IMConfig | None = None) -> None:
        super().__init__()
        self.module, self.config = module, config_or_default(config)
        if self.config.layers is not None:
            raise ImkernError(
                "IMConnection wraps one module, so config.layers must be None, "
                "as in IMConfig.recipe(layers=None)."
            )

    def forward(
        self, x: Tensor, *args: Any, token_mask: Tensor | None = None, **kwargs: Any
    ) -> Any:
        """`token_mask` is [batch, length], nonzero on real tokens. The rest goes to the module."""
        if x.dim() < 2:
            raise ImkernError(f"x must be [batch, ...], not {tuple(x.shape)}.")
        if token_mask is not None and token_mask.shape != x.shape[: token_mask.dim()]:
            raise ImkernError(
                f"token_mask has the shape {tuple(token_mask.shape)}, "
                f"which is not the start of x's, {tuple(x.shape)}."
            )
        return call_connected(self.module, token_mask, self.config, x, *args, **kwargs)
