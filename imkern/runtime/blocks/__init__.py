"""A layer's weights and its passes. A block knows nothing of solvers or of transformers."""

from typing import Any

from imkern.runtime.blocks.block import Block, Differentiable
from imkern.runtime.blocks.post_norm import GatedPostNorm, PostNorm, PostNormForward
from imkern.runtime.blocks.pre_norm import PreNorm

__all__ = ["Block", "Differentiable", "GatedPostNorm", "PostNorm", "PostNormForward", "PreNorm"]

BLOCKS: dict[str, type[Block[Any]]] = {
    kind.name: kind for kind in (PostNorm, PreNorm, PostNormForward, GatedPostNorm)
}
"""By the names that specs hold and exported programs store."""
