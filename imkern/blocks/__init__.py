"""A layer's weights and its four passes. A block knows nothing of solvers or of transformers."""

from typing import Any

from imkern.blocks.block import Block
from imkern.blocks.post_norm import PostNorm
from imkern.blocks.pre_norm import PreNorm

BLOCKS: dict[str, type[Block[Any, Any]]] = {kind.name: kind for kind in (PostNorm, PreNorm)}
