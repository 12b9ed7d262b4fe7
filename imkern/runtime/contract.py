"""The operations that a back end supplies, and the values that pass between them.

Tokens are packed: every tensor has one row for each real token, and no padding.

One naming rule holds in Python, Triton and C++. For a value `y`:

    y      the value                      from the forward pass
    dy     its cotangent                  from the VJP
    ty     its tangent                    from the JVP
    tdy    the tangent of its cotangent   from the tangent of the VJP

There are two precisions. *Operands* enter or leave a matrix product, and may have 16 bits.
Everything else is *state*, in fp32 or fp64, and so is all arithmetic between products.

Inputs are contiguous and are never written, except those named `into`. Outputs are fresh.
"""

from __future__ import annotations

from collections.abc import Callable, Sequence
from dataclasses import dataclass
from typing import TYPE_CHECKING, Any, NamedTuple, Protocol

from imkern.runtime.caching import cached_property

if TYPE_CHECKING:  # planning uses these values too, and needs no torch
    import torch
    from torch import Tensor

Constant = Any
"""A tensor for a kernel. In a spec it is any array, and in a plan what stands for one."""

STEEPNESS_FLOOR = 1e-24
"""The Polyak size divides by ‖g‖², or by this if it is larger."""

# Anderson mixes this many iterates. Their Gram matrix gets this ridge, relative to its diagonal,
# and that diagonal is raised by the last, so that a residual of 0 can be scaled.
MEMORY, RIDGE, SMALLEST_SQUARE = 5, 1e-4, 1e-30

ACTIVATIONS = ("gelu", "gelu_tanh", "relu", "silu", "tanh")
POOLINGS = ("first", "last", "max", "mean", "mean_sqrt", "weighted_mean")


def state_dtype(dtype: torch.dtype) -> torch.dtype:
    """The precision of the state when the products run in `dtype`."""
    import torch

    return torch.float64 if dtype == torch.float64 else torch.float32


@dataclass(frozen=True)
class Sequences:
    """Sequence i is the rows from `offsets[i]` up to `offsets[i + 1]`. It may be empty."""

    offsets: Tensor  # [sequences + 1], int64
    tokens: int
    max_length: int  # any upper bound

    @property
    def count(self) -> int:
        return self.offsets.shape[0] - 1

    @cached_property
    def owner(self) -> Tensor:
        """The sequence of each row."""
        import torch

        return torch.searchsorted(self.offsets[1:], self._numbers(self.tokens), right=True)

    def _numbers(self, count: int) -> Tensor:
        import torch

        return torch.arange(count, device=self.offsets.device)

    @cached_property
    def offsets_in_int32(self) -> Tensor:
        return self.offsets.int()

    @cached_property
    def tile_lists(self) -> dict[int, Tensor]:
        """Where a GPU's attention keeps its lists of tiles, by their size."""
        return {}

    @cached_property
    def _slots(self) -> tuple[Tensor, Tensor]:
        return self.owner, self._numbers(self.tokens) - self.offsets[self.owner]

    # The `torch` back end reaches sequences through these three, and `owner`.

    def pad(self, rows: Tensor) -> Tensor:
        """[tokens, ...] as [sequences, max_length, ...], with zeros on padding."""
        padded = rows.new_zeros(self.count, self.max_length, *rows.shape[1:])
        padded[self._slots] = rows
        return padded

    def pack(self, padded: Tensor) -> Tensor:
        return padded[self._slots]

    def padding(self) -> Tensor:
        return self._numbers(self.max_length) >= self.offsets.diff()[:, None]


class Dropout(NamedTuple):
    """A mask that is a function of (seed, site, row, column), so every pass can regenerate it."""

    p: float
    seed: Tensor  # [1], int64
    site: int  # attention uses one site for each head, counting up from this one

    @property
    def threshold(self) -> int:
        """An element is kept if its 24 random bits reach this."""
        return round(self.p * 2**24)

    @property
    def scale(self) -> float:
        return 1 / (1 - self.p) if self.p < 1 else 0.0


class Window(NamedTuple):
    """A query sees the keys of its sequence whose place is within `radius` of its own."""

    radius: int
    places: Tensor  # [tokens], int64: rising within a sequence, by more than 1 across a hole


class Rotary(NamedTuple):
    """Each token's angles, as state: [tokens, half of a head's width]."""

    cos: Tensor
    sin: Tensor


class Lookup(NamedTuple):
    """A row of an embedding table for each token."""

    table: Constant
    rows: Tensor  # [tokens], int64


class TableGradients(NamedTuple):
    """Sums in the shapes of `Relative`'s tables, as state. One that is not wanted is None.

    Attention's VJP adds `scale` times a table's cotangent. Its tangent adds the tangent of that.
    """

    bias: Tensor | None = None
    keys: Tensor | None = None
    queries: Tensor | None = None
    scale: float = 1.0


class Relative(NamedTuple):
    """What the distance from a key to a query adds to their score. All tables are state.

    With b = buckets[place of the query - place of the key + radius], where the distance is clamped
    to the radius, the score is scale (q·k + q·keys[:, b] + k·queries[:, b]) + bias[b, head].
    The tables are weights, so they have no tangents.
    """

    scale: float
    buckets: Constant  # [2 radius + 1], int64
    bias: Constant | None = None  # [buckets, heads]
    keys: Constant | None = None  # [hidden, buckets]
    queries: Constant | None = None  # [hidden, buckets]
    places: Tensor | None = None  # as in `Window`. A call fills it in
    into: TableGradients | None = None  # for the one VJP of a backward pass that accumulates


class Heads(NamedTuple):
    """How attention splits its rows and columns."""

    sequences: Sequences
    number: int
    dropout: Dropout | None
    window: Window | None = None
    relative: Relative | None = None  # never with a window
    dtype: torch.dtype | None = None  # of the layer's products, to which attention's may round


class Norm(NamedTuple):
    """A LayerNorm, and the dropout on the branch that enters it."""

    weight: Constant
    bias: Constant | None
    eps: float
    dropout: Dropout | None = None


class Field(NamedTuple):
    """f(h) = scale * (Layer(h) - shift * h)."""

    scale: float
    shift: float


class DualPrecision(NamedTuple):
    """One value in both precisions. Where those are equal, one tensor may be both."""

    state: Tensor
    operand: Tensor


class Branches(NamedTuple):
    """A value on the path that skips a sublayer, and one on the branch through it."""

    skip: Tensor  # state
    branch: Tensor  # operand


class DeferredNorm(NamedTuple):
    """LayerNorm(skip + branch), which the kernel that reads it computes. See `engine.fusion`."""

    skip: Tensor | DeferredNorm
    branch: Tensor
    norm: Norm


class Normed(NamedTuple):
    """What a LayerNorm's derivatives need. As a tangent, `rstd` holds that of log(rstd)."""

    unit: Tensor  # rows with mean 0 and variance 1
    rstd: Tensor  # [tokens]


class Attended(NamedTuple):
    context: Tensor  # operand
    lse: Tensor  # [tokens, heads]: the log of softmax's denominator


class Residual(NamedTuple):
    r: Tensor
    squares: Tensor  # [tokens]: each row's share of ‖r‖²


class Polyak(NamedTuple):
    """A step that was taken. Each row repeats its sequence's scalars."""

    g: Tensor
    size: Tensor  # [tokens]: η
    steepness: Tensor  # [tokens]: ‖g‖²


class History(NamedTuple):
    """Anderson's last iterates. Number i is in slot i % MEMORY, and unused slots hold anything."""

    r: Tensor  # [MEMORY, tokens, hidden]
    z: Tensor  # likewise: h - β r, with β = 1 / (1 + scale * shift)
    gram: Tensor  # [sequences, MEMORY, MEMORY]: ⟨r_i, r_j⟩


class Product(Protocol):
    """The three things that can be done with a weight W, stacked from blocks of rows."""

    def apply(self, x: Tensor, *, bias: bool, skip: Tensor | None = None) -> Tensor:
        """x Wᵀ, with or without the bias. With the state `skip` added, the result is state."""

    def apply_gelu(self, x: Tensor, *, keep: bool) -> tuple[Tensor, Tensor]:
        """z = x Wᵀ + bias, and gelu(z). Without `keep`, the second may have overwritten z."""

    def transpose(self, dy: Tensor, into: Tensor | None = None) -> Tensor:
        """dy W, added to the state `into` if there is one."""

    def accumulate(self, into: Tensor, dy: Tensor, x: Tensor, scale: float) -> None:
        """into += scale * dyᵀ x. `dy` may be a slice of columns."""


Candidate = str | tuple[int | str, ...]
"""A library's name, or the sizes of a tile."""


class Tunable(NamedTuple):
    """An operation that has several implementations, of which the first is the usual one."""

    name: str  # of all that decides which is the fastest
    candidates: Sequence[Candidate]
    run: Callable[[Candidate], Sequence[Tensor | None]]
    into: Tensor | None = None  # which a run may change


Choose = Callable[[Tunable], Candidate]


class Forward(Protocol):
    """What a back end needs for forward passes. `kernels.torch` spells out the formulas."""

    def check(self, device: torch.device) -> None:
        """Get ready to run on `device`, or raise `UnavailableError`."""

    def operand_dtype(self, dtype: torch.dtype) -> torch.dtype:
        """The precision in which operands are stored when the products run in `dtype`."""

    def product(
        self, weights: Sequence[Tensor], biases: Sequence[Tensor] | None, dtype: torch.dtype
    ) -> Product: ...

    def attention(self, qkv: Tensor, heads: Heads) -> Attended:
        """context = dropout(softmax(q kᵀ / √width)) v, within each sequence and head."""

    def first_rows(self, x: Tensor, sequences: Sequences) -> Tensor:
        """[sequences, width]: each one's first row, or zeros if it is empty."""

    def rotate(self, into: Tensor, rotary: Rotary, sign: float) -> Tensor:
        """qkv with each head of q and k turned by its token's angles. The transpose has sign -1."""

    def gelu(self, z: Tensor) -> Tensor:
        """m = z Φ(z): `activate` for the one activation that a product can have as its epilogue."""

    def activate(self, z: Tensor, name: str, gated: bool, dropout: Dropout | None = None) -> Tensor:
        """m = dropout(f(z)) or, if `gated`, dropout(f(z's first half) * its second).

        f is the one of `ACTIVATIONS` with this name.
        """

    def add_norm(self, s: Branches, norm: Norm) -> tuple[DualPrecision, Normed]:
        """y = LayerNorm(s.skip + dropout(s.branch))."""

    def pre_norm(
        self, skip: Tensor, branch: Tensor | None, norm: Norm, operand: torch.dtype
    ) -> tuple[Branches, Normed]:
        """y.skip = skip + dropout(branch), or `skip` itself, and y.branch = LayerNorm(y.skip)."""

    def explicit_step(
        self, y: Tensor, x: Tensor, field: Field, operand: torch.dtype
    ) -> DualPrecision:
        """x + f(x), given y = Layer(x)."""

    def history(self, like: Tensor, sequences: Sequences) -> History:
        """Returns an empty history for iterates like this one."""

    def anderson_step(
        self,
        h: DualPrecision,
        x: Tensor,
        y: Tensor,
        field: Field,
        into: History,
        number: int,
        tol: float,
        sequences: Sequences,
    ) -> tuple[DualPrecision, bool]:
        """Record h as iterate `number`, given y = Layer(h), and return the next.

        A sequence with ‖r‖ ≤ tol ‖h‖ keeps its h. The flag is set if all do, and that is known
        without waiting for a device.
        """


class Derivatives(Protocol):
    """What training, the descent solvers and WARP need besides."""

    def column_sums(self, into: Tensor, dy: Tensor, x: Tensor | None, scale: float) -> None:
        """into += scale * Σ_rows dy, or dy * x, where x is state: a bias's or a gain's gradient."""

    def attention_vjp(
        self, qkv: Tensor, out: Attended, dcontext: Tensor, heads: Heads
    ) -> Tensor: ...

    def attention_jvp(self, qkv: Tensor, out: Attended, tqkv: Tensor, heads: Heads) -> Attended: ...

    def attention_vjp_tangent(
        self,
        qkv: Tensor,
        out: Attended,
        dcontext: Tensor,
        tqkv: Tensor,
        tout: Attended,
        tdcontext: Tensor,
        heads: Heads,
    ) -> Tensor: ...

    def gelu_vjp(self, z: Tensor, dm: Tensor) -> Tensor:
        """GELU's Jacobian is diagonal, so this is its JVP too."""

    def gelu_vjp_tangent(self, z: Tensor, dm: Tensor, tz: Tensor, tdm: Tensor) -> Tensor: ...

    def activate_vjp(
        self, z: Tensor, dm: Tensor, name: str, gated: bool, dropout: Dropout | None = None
    ) -> Tensor: ...

    def activate_jvp(
        self, z: Tensor, tz: Tensor, name: str, gated: bool, dropout: Dropout | None = None
    ) -> Tensor: ...

    def activate_vjp_tangent(
        self,
        z: Tensor,
        dm: Tensor,
        tz: Tensor,
        tdm: Tensor,
        name: str,
        gated: bool,
        dropout: Dropout | None = None,
    ) -> Tensor: ...

    def add_norm_vjp(
        self, normed: Normed, dy: Tensor, norm: Norm, operand: torch.dtype
    ) -> Branches: ...

    def add_norm_jvp(
        self, normed: Normed, ts: Branches, norm: Norm
    ) -> tuple[DualPrecision, Normed]: ...

    def add_norm_vjp_tangent(
        self,
        normed: Normed,
        dy: Tensor,
        tnormed: Normed,
        tdy: Tensor,
        norm: Norm,
        operand: torch.dtype,
    ) -> Branches: ...

    def pre_norm_vjp(self, normed: Normed, dy: Branches, norm: Norm) -> Branches: ...

    def pre_norm_jvp(
        self,
        normed: Normed,
        tskip: Tensor,
        tbranch: Tensor | None,
        norm: Norm,
        operand: torch.dtype,
    ) -> tuple[Branches, Normed]: ...

    def pre_norm_vjp_tangent(
        self, normed: Normed, dbranch: Tensor, tnormed: Normed, tdy: Branches, norm: Norm
    ) -> Branches: ...

    # The turn from a forward pass to a backward one, at a layer's last norm or, bare, without one.

    def residual(
        self, s: Branches, h: Tensor, x: Tensor, norm: Norm, field: Field
    ) -> tuple[Residual, Normed, Branches]:
        """`add_norm`, then r = h - x - f(h), then `add_norm_vjp` of r."""

    def residual_tangent(
        self,
        normed: Normed,
        r: Tensor,
        ts: Branches,
        v: Tensor,
        k: Tensor | None,
        norm: Norm,
        field: Field,
    ) -> tuple[Tensor, Normed, Branches]:
        """`add_norm_jvp`, then u = v - J v + k r, then `add_norm_vjp_tangent` along u."""

    def bare_residual(
        self, y: Tensor, h: Tensor, x: Tensor, field: Field, operand: torch.dtype
    ) -> tuple[Residual, Tensor]:
        """r = h - x - f(h), given y = Layer(h), and r as an operand, which may be r itself."""

    def bare_residual_tangent(
        self, ty: Tensor, r: Tensor, v: Tensor, k: Tensor | None, field: Field, operand: torch.dtype
    ) -> DualPrecision:
        """u = v - J v + k r, given ty, the layer's JVP of v."""

    # h - η g, with g = 2 (r - Jᵀ r). `dh` is the layer's VJP of r.

    def fixed_step(
        self, h: DualPrecision, r: Tensor, dh: Tensor, field: Field, lr: float
    ) -> DualPrecision: ...

    def polyak_step(
        self,
        h: DualPrecision,
        residual: Residual,
        dh: Tensor,
        field: Field,
        lr: float,
        sequences: Sequences,
    ) -> tuple[DualPrecision, Polyak]: ...

    def polyak_step_vjp(
        self, step: Polyak, c: DualPrecision, lr: float, sequences: Sequences
    ) -> tuple[DualPrecision, Tensor]:
        """v = η (c - 2 k g) and k, which is ⟨c, g⟩ / ‖g‖² where η < lr and 0 elsewhere."""

    # WARP's Jacobian i is Σ e vᵀ over the rows of segment i. All of these are state.

    def segment_outer(self, e: Tensor, v: Tensor, segments: Sequences) -> Tensor:
        """Σ e vᵀ for each segment: [segments, e's width, v's]. `e` may be a slice of columns."""

    def segment_dots(self, a: Tensor, b: Tensor, segments: Sequences) -> Tensor:
        """Σ ⟨a, b⟩ for each segment."""

    def segment_scale(self, e: Tensor, alpha: Tensor, segments: Sequences) -> Tensor:
        """Each row times its segment's `alpha`."""

    def segment_gram(self, ee: Tensor, vv: Tensor, down: Sequences, across: Sequences) -> Tensor:
        """Σ ee * vv over each segment of the rows and each of the columns."""


class Kernels(Forward, Derivatives, Protocol):
    """A back end: a module with the functions of both contracts."""
