"""The kernels compute nothing for padding, and a head in torch may read it all the same."""

import warnings
from collections.abc import Callable, Hashable
from dataclasses import is_dataclass
from functools import partial
from typing import Any

import torch
from torch import Tensor
from torch.utils._pytree import tree_leaves

from imkern.on_torch.autograd.watchers import is_watched
from imkern.on_transformers.left_padding import SHIFT
from imkern.runtime.folders.families import UnfusableError

Filled = Callable[[float], tuple[object, Tensor | None]]
"""A call's output, with padding's states of about this size, and its mask if it has padding."""

_TRIALS = 8.0, -8.0  # with one of which a linear score is high


class PaddingCheck:
    """Finds out what one model's head does with padding, at its first padded call of each kind."""

    def __init__(self) -> None:
        self._scores: dict[Hashable, list[int] | None] = {}

    def __call__(self, call: Filled, kind: Hashable) -> object:
        """Scores of positions, such as an answer's start, get the lowest value on padding.

        Raises `UnfusableError` if padding reaches any result that is not its own.
        """
        output, real = call(0.0)
        if real is None:
            return output
        results = _tensors(output)
        if kind not in self._scores:
            self._scores[kind] = _scores(results, [_tensors(call(n)[0]) for n in _TRIALS], real)
        if (scores := self._scores[kind]) is None:
            raise UnfusableError("its head or its loss reads the hidden states of padding")
        for score in (results[number] for number in scores):
            score.masked_fill_(~real.to(score.device), torch.finfo(score.dtype).min)
        return output


class LossCheck:
    """A base model's hook. It warns if a loss's gradient reaches the hidden states of padding."""

    def __init__(self) -> None:
        # Only the first passes that have padding are checked, since a check waits for a GPU.
        self._passes_left = 8

    def __call__(self, base: object, args: object, kwargs: dict[str, Any], output: Any) -> None:
        hidden, real = output[0], getattr(kwargs.get("imkern_layout"), "real", None)
        if is_watched(hidden) or real is None or SHIFT in kwargs:
            return
        if self._passes_left > 0 and hidden.requires_grad:
            hidden.register_hook(partial(self._check, real))

    def _check(self, real: Tensor, dhidden: Tensor | None) -> None:
        if dhidden is None or is_watched(dhidden):
            return
        trimmed = dhidden.shape[1] - real.shape[1]
        padding = dhidden[~torch.nn.functional.pad(real, (0, trimmed)).to(dhidden.device)]
        self._passes_left -= len(padding) > 0
        if (padding.abs() > 0).any():  # a masked overflow is NaN, and does not count
            warnings.warn(
                "The loss reads the hidden states of padding, which a fused model leaves as zeros, "
                "so it is not the stock model's. Give padding the label -100, or mask it in the "
                "head. Or call imkern.remove.",
                RuntimeWarning,
                stacklevel=1,
            )


def _tensors(output: object) -> list[Tensor]:
    leaves = tree_leaves(vars(output) if is_dataclass(output) else output)
    return [leaf for leaf in leaves if isinstance(leaf, Tensor)]


def _scores(results: list[Tensor], trials: list[list[Tensor]], real: Tensor) -> list[int] | None:
    """The results that have one number for each position. None if padding moves a real one."""
    found = []
    for number, (own, *others) in enumerate(zip(results, *trials, strict=True)):
        if all(torch.equal(own, other) for other in others):
            continue
        rows = real.to(own.device) if own.shape[:2] == real.shape else ...
        if not all(own[rows].allclose(other[rows], equal_nan=True) for other in others):
            return None
        found += [number] if own.shape == real.shape and own.is_floating_point() else []
    return found
