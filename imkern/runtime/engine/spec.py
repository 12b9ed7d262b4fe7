"""A whole model as data: its weights and its options, with no code and no library's classes."""

from __future__ import annotations

from collections.abc import Callable
from dataclasses import dataclass
from typing import Any, NamedTuple, TypeVar

from imkern.runtime.arrays import Array, DType, array_types, as_dtype
from imkern.runtime.blocks import BLOCKS
from imkern.runtime.blocks.block import LayerSettings
from imkern.runtime.contract import Norm, Relative
from imkern.runtime.solvers.config import IMConfig

Tree = TypeVar("Tree")
Leaf = TypeVar("Leaf")


class Dense(NamedTuple):
    """activation(x Wᵀ + bias), in the state's precision whatever that of the layers."""

    weight: Array
    bias: Array | None
    activation: str | None = None


class Normalize(NamedTuple):
    """Scales each row to the length 1."""


Step = Dense | Norm | Normalize


class Embeddings(NamedTuple):
    """A token's rows of these tables are added up, and then go through `steps`."""

    words: Array | None  # None if each call brings the words' vectors
    types: Array | None = None
    positions: Array | None = None
    steps: tuple[Step, ...] = ()
    padding_id: int | None = None  # if given, positions count the other tokens, from this plus 1


class Frequencies(NamedTuple):
    """Of rotary positions, for the layers whose settings name this kind."""

    kind: str
    values: Array  # [half of a head's width]
    factor: float  # on the cosines and sines


class Projection(NamedTuple):
    """dense(norm(table))ᵀ: DeBERTa's position keys or queries, which a runner computes once."""

    table: Array
    norm: Norm | None
    dense: Dense

    @property
    def shape(self) -> tuple[int, int]:
        return len(self.dense.weight), len(self.table)


class Module(NamedTuple):
    """A layer's Linear or LayerNorm."""

    name: str  # one of its block's `MODULES`
    weight: Array
    bias: Array | None


class LayerSpec(NamedTuple):
    block: str  # its key in `BLOCKS`
    settings: LayerSettings
    modules: tuple[Module, ...]  # those that it has
    connection: IMConfig | None  # None for a stock layer
    dtype: DType  # of its products, unless a precision is chosen
    relative: Relative | None = None

    @property
    def arrays(self) -> list[Array | None]:
        """The weight and then the bias of each of its block's `MODULES`."""
        found = {name: (weight, bias) for name, weight, bias in self.modules}
        names = BLOCKS[self.block].MODULES
        return [array for name in names for array in found.get(name, (None, None))]


class Convolution(NamedTuple):
    """DeBERTa-v2's: the first layer's output becomes norm(it + dense(its input's neighbours))."""

    radius: int
    dense: Dense
    norm: Norm


class HeadSpec(NamedTuple):
    pooling: tuple[str, ...]  # of the contract's `POOLINGS`, side by side; none keeps every token
    steps: tuple[Step, ...] = ()
    skips_prompt: bool = False  # whether the pooling leaves out each text's prompt


FIRST_TOKEN = HeadSpec(("first",))


class ModelSpec(NamedTuple):
    """A whole model. Its outputs are the last hidden states, if `hidden`, and then its head's."""

    width: int  # of the words' vectors
    dtype: DType  # of the hidden states between layers
    embeddings: Embeddings
    layers: tuple[LayerSpec, ...]
    frequencies: tuple[Frequencies, ...] = ()
    convolution: Convolution | None = None
    final_norm: Norm | None = None
    head: HeadSpec | None = None
    hidden: bool = True

    def with_head(self, head: HeadSpec) -> ModelSpec:
        """Returns the spec whose only output is this head's."""
        return self._replace(head=head, hidden=False)

    @property
    def reads_first_token_only(self) -> bool:
        return not self.hidden and bool(self.head and self.head._replace(steps=()) == FIRST_TOKEN)

    @property
    def kinds_of_layer(self) -> tuple[LayerSpec, ...]:
        """One layer for each set of kernels that the layers run."""
        kinds = {
            (layer.block, layer.settings, layer.connection, len(layer.modules)): layer
            for layer in self.layers
        }
        return tuple(kinds.values())

    def without_head(self) -> ModelSpec:
        """The spec for a head in torch. It gives first tokens alone if the head reads no more."""
        if self.reads_first_token_only:
            return self.with_head(FIRST_TOKEN)
        return self._replace(head=None, hidden=True)


@dataclass(slots=True)
class Weight:
    """Stands for an array or a `Projection` in an outline of a spec, and in a plan."""

    number: int
    shape: tuple[int, ...]
    dtype: DType
    device: object

    def __hash__(self) -> int:
        return self.number

    def __repr__(self) -> str:
        return f"w{self.number}"


def mapped(tree: Tree, kind: type | tuple[type, ...], change: Callable[[Any], object]) -> Tree:
    """Nested dicts and tuples, named or not, with each leaf of this kind changed."""
    changed: Any = tree
    if isinstance(tree, kind):
        changed = change(tree)
    elif isinstance(tree, tuple):
        changed = tuple.__new__(type(tree), [mapped(part, kind, change) for part in tree])
    elif isinstance(tree, dict):
        changed = {name: mapped(part, kind, change) for name, part in tree.items()}
    return changed  # type: ignore[no-any-return]


def leaves(tree: object, kind: type[Leaf] | tuple[type[Leaf], ...]) -> list[Leaf]:
    if isinstance(tree, kind):
        return [tree]
    parts = tree if isinstance(tree, tuple) else tree.values() if isinstance(tree, dict) else ()
    return [leaf for part in parts for leaf in leaves(part, kind)]


def outline(spec: Tree) -> tuple[Tree, list[Array | Projection]]:
    """The spec with a `Weight` for each array, which can be hashed, and the arrays by number."""
    arrays: list[Array | Projection] = []
    weights: dict[int, Weight] = {}

    def numbered(array: Array | Projection) -> Weight:
        if id(array) not in weights:
            like = array.table if isinstance(array, Projection) else array
            dtype, device = as_dtype(like.dtype), getattr(like, "device", "cpu")
            dtype = dtype if like is array else dtype.state
            weights[id(array)] = Weight(len(arrays), array.shape, dtype, device)
            arrays.append(array)
        return weights[id(array)]

    return mapped(spec, (*array_types(), Projection), numbered), arrays
