"""The floor: the time of the weights' matrix products alone, on real tokens.

Each kind of product is timed for one layer, by the fastest routine at hand, and multiplied by
the number of times that the model needs it. Preparing weights is not counted.
"""

from collections import Counter
from collections.abc import Sequence
from functools import partial

import torch
from torch import Tensor
from transformers import PreTrainedModel

from imkern.on_torch.engine import capture
from imkern.on_torch.kernels import cpu
from imkern.on_torch.kernels.blas import BlasProduct
from imkern.on_torch.kernels.cpu.packed import PackedProduct
from imkern.on_transformers.modules import read_spec
from imkern.runtime.arrays import as_tensor
from imkern.runtime.blocks import BLOCKS
from imkern.runtime.contract import Kernels, Product, state_dtype
from imkern.runtime.engine.frozen import DTYPES
from imkern.runtime.solvers import solver_for
from imkern.runtime.solvers.config import IMConfig
from imkern.runtime.solvers.solver import EVERYTHING, ITERATES, NOTHING, STOCK
from imkern.tools.bench.timing import Call, seconds_of

_REPEATS = 3
_IN_A_GRAPH = 20  # passes, so that the time of launching and waiting is not counted


def count_passes(config: IMConfig, layers: int, *, training: bool, recompute: bool) -> Counter[str]:
    """How many times all of a layer's weights are applied, transposed and accumulated into."""
    kept = EVERYTHING if training else NOTHING
    connection = solver_for(config).passes(ITERATES if training and recompute else kept)
    changed = len(config.numbers(layers))
    return sum([connection] * changed + [STOCK.passes(kept)] * (layers - changed), Counter())


def product_weights(model: PreTrainedModel) -> list[Tensor]:
    """Those of the first layer's products, each with the modules that it joins."""
    layer = read_spec(model)[0].layers[0]
    weights = {module.name: as_tensor(module.weight).detach() for module in layer.modules}
    joined = BLOCKS[layer.block].PRODUCTS.values()
    return [torch.cat([weights[name] for name in names]) for names in joined]


def verbs(product: Product, x: Tensor, dy: Tensor, grad: Tensor) -> dict[str, Call]:
    return {
        "apply": partial(product.apply, x, bias=False),
        "transpose": partial(product.transpose, dy),
        "accumulate": partial(product.accumulate, grad, dy, x, 1.0),
    }


def prepacked(weight: Tensor, x: Tensor) -> Call:
    packed = torch.ops.mkldnn._reorder_linear_weight(weight.contiguous(), len(x))
    return partial(torch.ops.mkldnn._linear_pointwise, x, packed, None, "none", [], "")


def _routines(
    kernels: Kernels, weight: Tensor, tokens: int, precision: str | None
) -> dict[str, dict[str, Call]]:
    x, dy = (weight.new_empty(tokens, width).normal_() for width in reversed(weight.shape))
    grad, dtype = torch.zeros_like(weight, dtype=state_dtype(weight.dtype)), weight.dtype
    if precision not in (None, "fp32") and kernels is cpu:
        x, dy = x.float(), dy.float()
        packed = PackedProduct([weight], None, str(precision))
        return {"imkern, packed": verbs(packed, x, dy, grad)}
    if precision:
        dtype = DTYPES[precision].in_torch
        weight, x, dy = (t.to(dtype) for t in (weight, x, dy))
    routines = {"torch": verbs(BlasProduct([weight], None, dtype), x, dy, grad)}
    own = kernels.product([weight], None, dtype)
    if not isinstance(own, BlasProduct):
        operand = kernels.operand_dtype(dtype)
        routines["imkern"] = verbs(own, x.to(operand), dy.to(operand), grad)
    if kernels is cpu and dtype == torch.float32:
        routines["imkern, packed"] = verbs(cpu.repeated_product([weight], None, dtype), x, dy, grad)
    if weight.is_cpu and dtype == torch.float32 and torch.backends.mkldnn.is_available():
        routines["oneDNN"] = {"apply": prepacked(weight, x), "transpose": prepacked(weight.T, dy)}
    return routines


class Floor:
    def __init__(
        self,
        kernels: Kernels,
        weights: Sequence[Tensor],
        tokens: int,
        passes: Counter[str],
        precision: str | None = None,
    ) -> None:
        self._device, self._passes = weights[0].device, passes
        routines = [_routines(kernels, weight, tokens, precision) for weight in weights]
        self.routines: dict[str, str] = {}
        self._calls: dict[str, list[Call]] = {}
        for verb in passes:
            options = {
                name: [routine[name][verb] for routine in routines]
                for name, known in routines[0].items()
                if verb in known
            }
            seconds = {name: self._seconds(calls) for name, calls in options.items()}
            self.routines[verb] = min(seconds, key=seconds.__getitem__)
            self._calls[verb] = options[self.routines[verb]]

    def _seconds(self, calls: Sequence[Call]) -> float:
        def one_pass() -> None:
            for call in calls:
                call()

        def many() -> None:
            for _ in range(_IN_A_GRAPH):
                one_pass()

        if (recorder := capture.recorder(self._device)) is None:
            return min(seconds_of(one_pass, self._device) for _ in range(_REPEATS))
        one_pass()
        replay = recorder.record(many)
        return min(seconds_of(replay, self._device) for _ in range(_REPEATS)) / _IN_A_GRAPH

    def run(self) -> None:
        """Makes every pass, so that it can take turns with a model."""
        for verb in self._passes.elements():
            for call in self._calls[verb]:
                call()

    def measure(self) -> float:
        return sum(self._seconds(self._calls[verb]) * n for verb, n in self._passes.items())
