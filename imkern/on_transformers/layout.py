"""Where the real tokens of a padded batch are."""

from collections.abc import Callable, Hashable, Mapping, Sequence
from dataclasses import dataclass
from typing import Any, Self, TypeVar, cast

import torch
from torch import Tensor
from torch.utils.weak import WeakIdKeyDictionary
from transformers import Cache

from imkern.errors import ImkernError
from imkern.on_torch.autograd.zeros import gathered, is_large, zeros
from imkern.runtime.blocks.block import Packing
from imkern.runtime.contract import Rotary, Sequences, state_dtype

Reader = TypeVar("Reader", bound=Callable[..., Any])

_CACHE = "attend to no keys but their own tokens', so they take no cache and no prefix tuning"
_ONE_SEQUENCE = "need one sequence in each row"
_SCORES = "compute plain softmax attention"
# The keywords that a stock layer's attention acts on, and the kernels do not. It passes over any
# other, such as `encoder_hidden_states`, which is for decoders.
_UNREAD = {
    "cache": _CACHE,
    "past_key_values": _CACHE,
    "is_causal": "attend in both directions",
    "cu_seq_lens_q": _ONE_SEQUENCE,
    "cu_seq_lens_k": _ONE_SEQUENCE,
    **dict.fromkeys(("position_bias", "sliding_window", "softcap", "s_aux"), _SCORES),
}
_READINGS = WeakIdKeyDictionary()


def holds(condition: Tensor, problem: str) -> bool:
    """Compiled code cannot branch on a value, so it raises the `problem` when it runs."""
    if torch.compiler.is_compiling():
        torch._assert_async(condition, problem)
    return torch.compiler.is_compiling() or bool(condition)


def once_for_each_tensor(read: Reader) -> Reader:
    """All layers of a call get the same mask, and to read one waits for the device.

    A tensor of inference mode does not record its changes, so it is read each time.
    """

    def remembered(tensor: Tensor, *others: Hashable) -> Any:
        if torch.compiler.is_compiling() or tensor.is_inference():
            return read(tensor, *others)
        modes = torch.is_grad_enabled(), torch.is_inference_mode_enabled()
        key = read, tensor._version, modes, others
        if (known := _READINGS.get(tensor)) is None or known[0] != key:
            _READINGS[tensor] = known = key, read(tensor, *others)
        return known[1]

    return cast(Reader, remembered)


def forget(mask: object) -> None:
    """A caller's own mask is read anew in each call: torch records no edit through `.data`."""
    if isinstance(mask, Tensor) and not torch.compiler.is_compiling():
        _READINGS.pop(mask, None)


@dataclass(frozen=True)
class Layout:
    """The default is a batch with no padding."""

    real: Tensor | None = None  # [batch, length], bool
    index: Tensor | None = None  # of the real tokens in the flattened batch
    ends: Tensor | None = None  # 0, then where each sequence ends among the real tokens

    @classmethod
    def of(cls, mask: Tensor) -> Self:
        """Finds the layout in a [batch, length] mask. On a GPU, this waits for the device."""
        real = mask != 0
        if torch.onnx.is_in_onnx_export():  # which never packs
            return cls(real)
        ends = torch.nn.functional.pad(real.sum(1).cumsum(0), (1, 0))
        return cls(real, real.flatten().nonzero()[:, 0], ends)

    def packing(
        self, padded: Tensor, angles: Mapping[str, tuple[Tensor, Tensor]], placed: bool = False
    ) -> Packing:
        """`angles` has transformers' cos and sin for each kind of rotary attention.

        With those, or if `placed`, the packing has the tokens' places.
        """
        (batch, length, _), device = padded.shape, padded.device
        tokens = batch * length if self.index is None else self.index.shape[0]
        ends = torch.arange(batch + 1, device=device) * length if self.ends is None else self.ends
        sequences = Sequences(ends.to(device), tokens, length)
        if not (angles or placed):
            return Packing(sequences)

        def half(both: Tensor) -> Tensor:
            first = both[..., : both.shape[-1] // 2].expand(batch, length, -1)
            return self.pack(first).to(state_dtype(padded.dtype)).contiguous()

        rotaries = {kind: Rotary(half(cos), half(sin)) for kind, (cos, sin) in angles.items()}
        places = (
            torch.arange(tokens, device=device) if self.index is None else self.index.to(device)
        )
        return Packing(sequences, places, rotaries)

    def pack(self, padded: Tensor) -> Tensor:
        rows = padded.flatten(0, 1)
        if self.index is None:
            return rows
        index = self.index.to(rows.device)
        large = is_large(rows.numel() * rows.element_size(), rows)
        return gathered(rows, index) if large else rows.index_select(0, index)

    def unpack(self, rows: Tensor, shape: torch.Size) -> Tensor:
        if self.index is not None:
            (padded,) = zeros([(shape[0] * shape[1], shape[2])], rows.dtype, rows)
            rows = padded.index_copy_(0, self.index.to(rows.device), rows)
        return rows.view(shape)


def layout_for_layer(
    padded: Tensor,
    mask: object,
    known: Layout | None,
    keywords: Mapping[str, object],
    window: int | None = None,
    positional: Sequence[object] = (),
) -> Layout:
    """Finds the layout in a layer's arguments. `known` is what the base model's hook found."""
    check_keywords(keywords)
    if any(isinstance(argument, Cache) for argument in positional):
        _refuse("cache")
    layout = read_mask(padded.shape[0], mask, window) if known is None else known
    if layout.real is not None and layout.real.shape != padded.shape[:2]:
        raise ImkernError(
            f"attention_mask has the shape {tuple(layout.real.shape)}, but the tokens have "
            f"{tuple(padded.shape[:2])}. They must be equal."
        )
    return layout


def check_keywords(keywords: Mapping[str, object]) -> None:
    for name in _UNREAD:
        if keywords.get(name) is not None and keywords[name] is not False:
            _refuse(name)


def _refuse(name: str) -> None:
    raise ImkernError(
        f"A layer was given {name}, but imkern's layers {_UNREAD[name]}. "
        "Leave it out, or call the stock model."
    )


def read_mask(batch: int, mask: object, window: int | None) -> Layout:
    """Finds the layout in a layer's mask, whose form depends on the attention setting."""
    if mask is None:
        return Layout()
    if not isinstance(mask, Tensor) or mask.dim() not in (2, 4):
        given = f"{mask.dim()} dimensions" if isinstance(mask, Tensor) else type(mask).__name__
        raise ImkernError(
            f"imkern's layers cannot read this attention mask ({given}). "
            "Pass the model a [batch, length] attention_mask."
        )
    return Layout.of(mask) if mask.dim() == 2 else _read_square(mask, batch, window)


@once_for_each_tensor
def _read_square(mask: Tensor, batch: int, window: int | None) -> Layout:
    seen, hidden = mask == 1, mask == 0
    if mask.is_floating_point():
        # Additive masks hold no 1. DeBERTa's multiply, and hide everything from a padded query.
        additive = ~seen.any()
        seen, hidden = (
            seen | (additive & hidden),
            (additive & (mask <= -1e4)) | (~additive & hidden),
        )
    real = seen.any(2, keepdim=True).any(1, keepdim=True)
    expected = real if window is None else real.expand_as(seen).triu(-window).tril(window)
    problem = (
        "This attention mask does more than mark padding: it holds a bias, or differs between "
        "queries or heads, as a causal mask or packed documents do. imkern's layers need one "
        "sequence in each row, and a [batch, length] attention_mask."
    )
    if not holds((seen | hidden).all() & ((seen == expected) | ~real.mT).all(), problem):
        raise ImkernError(problem)
    return Layout.of(real[:, 0, 0].expand(batch, -1))
