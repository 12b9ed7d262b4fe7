"""An edit below the head. The blocks under it run once, and a Jacobian has a term per token."""

from collections.abc import Iterable
from contextlib import ExitStack, suppress
from dataclasses import replace

import numpy
import torch
from torch import Tensor, nn

from imkern.on_transformers.layer import FusedLayer
from imkern.on_transformers.live import LiveClassifier, ModuleRunner
from imkern.on_transformers.modules import read_spec
from imkern.on_transformers.patch import fuse_stock_layers, overriding
from imkern.runtime import backends
from imkern.runtime.arrays import as_tensor
from imkern.runtime.compiled.processor import native_instructions
from imkern.runtime.engine.frozen import Engine
from imkern.runtime.engine.request import Request
from imkern.runtime.engine.spec import FIRST_TOKEN
from imkern.runtime.folders import record
from imkern.runtime.folders.families import UnfusableError
from imkern.runtime.predict import sixteen_bits
from imkern.runtime.predict.decisions import spots_of
from imkern.runtime.predict.runner import request_of
from imkern.runtime.predict.text_model import Advance, unnoticed
from imkern.runtime.solvers import solver_for
from imkern.tools.warp.linearise.edit import Edit
from imkern.tools.warp.linearise.layer_pass import LayerPass
from imkern.tools.warp.structure import Structure, substituted

MAX_CACHE_BYTES = 2**31  # of hidden states; past it, the lower blocks run every time
_SAMPLE_TOKENS = 4096


class _Cached(ModuleRunner):
    """The blocks `below` give their output for each sequence once, and it is kept."""

    def __init__(self, model: nn.Module, below: list[str], tuple_length: int) -> None:
        super().__init__(model)
        self.below, self._tuple_length = [*map(model.get_submodule, below)], tuple_length
        self.engine: Engine | None = None  # which runs in their place
        self.unfilled: set[bytes] = set()
        self._hidden: dict[bytes, Tensor] = {}

    @staticmethod
    def _keys(request: Request) -> list[bytes]:
        ids = request.ids if request.types is None else numpy.c_[request.ids, request.types]
        return [sequence.tobytes() for sequence in numpy.split(ids, request.offsets[1:-1])]

    def reserve(self, request: Request, like: Tensor) -> Tensor:
        """Returns the zeros that passes over the request's new sequences will fill."""
        lengths = zip(self._keys(request), numpy.diff(request.offsets).tolist(), strict=True)
        new = {key: length for key, length in lengths if key not in self._hidden}
        width, held = self.model.config.hidden_size, sum(map(len, self._hidden.values()))
        if not self.below or (held + sum(new.values())) * width * like.itemsize > MAX_CACHE_BYTES:
            self.below, self._hidden, new = [], {}, {}
        store, self.unfilled = like.new_zeros(sum(new.values()), width), set(new)
        self._hidden |= zip(new, store.split([*new.values()]), strict=True)
        return store

    def _fill(self, keys: list[bytes], outputs: Iterable[Tensor]) -> None:
        for key, output in zip(keys, outputs, strict=True):
            if key in self.unfilled:
                self._hidden[key].copy_(output[: len(self._hidden[key])])

    def forward(self, request: Request) -> Tensor:
        if not self.below:
            return super().forward(request)
        keys, size = self._keys(request), self._tuple_length
        if not self.unfilled.isdisjoint(keys):
            if self.engine is None:
                with self.below[-1].register_forward_hook(
                    lambda _, __, output: self._fill(keys, output[0] if size else output)
                ):
                    return super().forward(request)
            packed = as_tensor(self.engine(request._replace(to_host=False))[0])
            self._fill(keys, packed.split(numpy.diff(request.offsets).tolist()))
        hidden = nn.utils.rnn.pad_sequence([self._hidden[key] for key in keys], batch_first=True)
        output = (hidden, *[None] * (size - 1)) if size else hidden
        with substituted(self.below, lambda *_, **__: output):
            return super().forward(request)


class InnerEdit(Edit):
    """A served precision rounds otherwise after each change, so no view can follow it.

    In 16 bits, a margin must hold as the model's own modules round. So those give its logits, and
    the kernels give its Jacobians and its logits within `roughly`.
    """

    batch_rows, screens = 32, True

    def __init__(
        self, classifier: LiveClassifier, structure: Structure, layer: str, backend: str
    ) -> None:
        super().__init__(classifier, structure, layer, backend)
        model, below = self._classifier.model, structure.below(layer)
        self._runner = _Cached(model, below, structure.tuple_length)
        self._classifier = classifier.changed(runner=self._runner)
        self._share = 0 if layer in structure.shared_input else 0.5 / classifier.head.sides
        connected = _fused_layers(model)
        fuse_stock_layers(model, backend)
        fused, last = _fused_layers(model), None
        stock = [module for name, module in fused.items() if name not in connected]
        self._as_modules = [] if self._rounds_like_kernels else stock
        with suppress(UnfusableError):
            spec = read_spec(model)[0]
            # The plan of the lower layers must compute those blocks, and no more.
            same = len(spec.layers) == len(structure.blocks) and spec.convolution is None
            if self._rounds_like_kernels and below and same and spec.embeddings.words is not None:
                layers = spec.layers[: len(below)]
                lower = spec._replace(layers=layers, final_norm=None, head=None, hidden=True)
                self._runner.engine = Engine(lower, model.device, None, self._backend)
            if same and spec.head and spec.head.pooling == FIRST_TOKEN.pooling:
                last = structure.blocks[-1]
        self._passes = [self._take(own, name, name == last) for name, own in fused.items()]
        # An IM model may amplify rounding in a few rows, which no sample would show.
        if fused and not hasattr(model.config, record.KEY):
            self.rough_dtype = _rough_dtype(model.dtype, classifier.device, self._backend)

    def _take(self, module: FusedLayer, name: str, first_tokens: bool) -> LayerPass:
        setup = module.im_setup
        changing = setup.paths.modules_in(self._layer.removeprefix(f"{name}."))
        if not changing and self._layer.startswith(f"{name}."):  # as an adapter's Linear is
            changing = [*setup.paths.block.MODULES]
        overriding([module], run=(own := LayerPass(changing, first_tokens)), recompute=False)
        if config := setup.solver.config:  # however it was trained, we need its true derivative
            exact = solver_for(replace(config, backward="unrolled"))
            overriding([module], solver=exact, recompute=True)
        return own

    def roughly(self) -> ExitStack:
        undo = ExitStack()
        undo.callback(setattr, self, "_as_modules", self._as_modules)
        self._as_modules = []
        for own in self._passes:
            undo.callback(setattr, own, "dtype", own.dtype)
            own.dtype = self.rough_dtype
        return undo

    def _request(self, rows: Tensor) -> Request:
        return request_of([tokens for i in rows.tolist() for tokens in self.decisions[i].inputs])

    def _logits(self, classifier: LiveClassifier, rows: Tensor, advance: Advance) -> Tensor:
        decisions = [self.decisions[i] for i in rows.tolist()]
        with overriding(self._as_modules, eager=True):
            outputs = classifier.outputs(decisions, advance)
        return torch.from_numpy(classifier.head.logits(outputs, spots_of(decisions)))

    def _read(self, rows: Tensor, advance: Advance, all_views: bool) -> Tensor:
        if not len(rows):
            return self.logits(rows)
        store = self._runner.reserve(self._request(rows), self.weight)
        logits = self._logits(self._classifier, rows, advance)
        self._classifier.shard.merged(store)
        self._runner.unfilled.clear()
        return logits

    def _forward(self, rows: Tensor) -> Tensor:
        outputs, head = self._runner.forward(request := self._request(rows)), self._classifier.head
        if head.per_token:
            outputs = outputs[request.offsets[:-1] + spots_of(self._windows.decisions(rows))]
        return self._windows.logits(outputs.unflatten(0, (-1, 1, head.sides)), rows)

    def _batches(self, rows: Tensor) -> Iterable[list[int]]:
        longest = [self.decisions[i].longest for i in rows.tolist()]
        return self._classifier.batches(longest, self._share)

    def views(self, rows: Tensor) -> Tensor:
        return self._logits(self._classifier.alone(), rows, unnoticed)[:, None]

    def affordable(self, rows: Tensor) -> Tensor:
        lengths = torch.tensor([len(self.decisions[i].longest.ids) for i in rows.tolist()])
        return rows[lengths.cumsum(0) - lengths < _SAMPLE_TOKENS]  # the first, however long


def _fused_layers(model: nn.Module) -> dict[str, FusedLayer]:
    return {name: own for name, own in model.named_modules() if isinstance(own, FusedLayer)}


def _rough_dtype(dtype: torch.dtype, device: str, backend: str) -> torch.dtype | None:
    """One in which the kernels multiply faster than the model does, if there is any."""
    if dtype != torch.float32:
        return dtype if dtype.itemsize == 2 else None
    if backends.resolve(backend, device) == "cpu":
        return torch.bfloat16 if native_instructions("bf16") else None
    return torch.float16 if sixteen_bits.candidates(device) else None
