"""A layer's weights and its passes. A block knows nothing of solvers or of transformers."""

from typing import Any

from imkern.runtime.blocks.block import Block
from imkern.runtime.blocks.post_norm import GatedPostNorm, PostNorm
from imkern.runtime.blocks.pre_norm import PreNorm

__all__ = ["Block", "GatedPostNorm", "PostNorm", "PreNorm"]

BLOCKS: dict[str, type[Block[Any, Any]]] = {
    kind.name: kind for kind in (PostNorm, PreNorm, GatedPostNorm)
}
"""By the names that specs hold and exported programs store."""
