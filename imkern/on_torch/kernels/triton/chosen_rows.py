"""The row kernels of inference, and the choice among each one's tiles and its twin in CUDA C++."""

from collections.abc import Callable
from functools import partial
from types import SimpleNamespace
from typing import Any

from torch import Tensor

from imkern.on_torch.kernels.triton import norm, quantize, step
from imkern.on_torch.kernels.triton.tiles import size_of
from imkern.runtime.contract import Candidate, Choose, Sequences, Tunable
from imkern.runtime.engine.spec import leaves

# Each with the number of its operands. Its results follow them, and are no operand's memory.
_OPERANDS: dict[Callable[..., None], int] = {
    norm.norm_into: 3,
    norm.norm_vjp_into: 4,
    norm.residual_into: 4,
    quantize.quantize_into: 5,
    step.bare_residual_into: 4,
    step.explicit_step_into: 3,
    step.slope_into: 3,
    step.update_into: 6,
}
_TILED = norm.norm_into, norm.norm_vjp_into, norm.residual_into
TRITON_ROWS = SimpleNamespace(**{kernel.__name__: kernel for kernel in _OPERANDS})


class ChosenRows:
    """Has the functions of `TRITON_ROWS`, each of which runs the candidate that `choose` takes."""

    def __init__(self, choose: Choose, cuda_rows: Any, *, by_size: bool) -> None:
        """`cuda_rows` may be None. Without `by_size`, one choice serves every batch."""
        self._choose, self._cuda_rows, self._by_size = choose, cuda_rows, by_size

    def __getattr__(self, name: str) -> Callable[..., None]:
        return partial(self._run, getattr(TRITON_ROWS, name))

    def _run(self, kernel: Callable[..., None], *given: Any) -> None:
        tensors = leaves(given, Tensor)
        rows, width = tensors[0].shape
        ways: dict[Candidate, Callable[..., None]] = {"triton": kernel}
        if kernel in _TILED:
            ways = {tile: partial(kernel, tile=tile) for tile in norm.tiles_for(tensors[0])}
        if self._cuda_rows and width <= self._cuda_rows.MAX_WIDTH:
            ways["cuda"] = getattr(self._cuda_rows, kernel.__name__)
        if len(ways) == 1:
            return kernel(*given)

        def trial(candidate: Candidate) -> list[Tensor]:
            results = leaves(given[_OPERANDS[kernel] :], Tensor)
            for result in results:  # or a kernel that writes nothing would pass its check
                result.zero_()
            ways[candidate](*given)
            return results

        form = "".join(str(tensor.itemsize) for tensor in tensors)
        words = [f"rows: {kernel.__name__} of {width}", form]
        if self._by_size:
            long = any(own.max_length > step.SHORT for own in leaves(given, Sequences))
            words += ["long"] * long + [size_of(rows)]
        return ways[self._choose(Tunable(", ".join(words), [*ways], trial))](*given)
