"""An edit below the head. The blocks under it run once, and a Jacobian has a term per token."""

from collections.abc import Iterable
from contextlib import suppress
from dataclasses import replace

import numpy
import torch
from torch import Tensor, nn

from imkern.on_transformers.layer import FusedLayer
from imkern.on_transformers.live import LiveClassifier, ModuleRunner
from imkern.on_transformers.modules import read_spec
from imkern.on_transformers.patch import overriding
from imkern.runtime.arrays import as_tensor
from imkern.runtime.engine.frozen import Engine
from imkern.runtime.engine.request import Request
from imkern.runtime.folders import record
from imkern.runtime.folders.families import UnfusableError
from imkern.runtime.predict import sixteen_bits
from imkern.runtime.predict.decisions import spots_of
from imkern.runtime.predict.runner import request_of
from imkern.runtime.predict.text_model import Advance, unnoticed
from imkern.runtime.solvers import solver_for
from imkern.tools.warp.linearise.edit import Edit
from imkern.tools.warp.linearise.unrolling import run_unrolled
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
    """A served precision rounds otherwise after each change, so no view can follow it."""

    batch_rows = 32

    def __init__(
        self, classifier: LiveClassifier, structure: Structure, layer: str, backend: str
    ) -> None:
        super().__init__(classifier, structure, layer, backend)
        model, below = self._classifier.model, structure.below(layer)
        self._runner = _Cached(model, below, structure.tuple_length)
        self._classifier = classifier.changed(runner=self._runner)
        # An IM model may amplify rounding in a few rows, which no sample would show.
        if model.dtype == torch.float32 and not hasattr(model.config, record.KEY):
            self.screen = torch.float16 if sixteen_bits.candidates(classifier.device) else None
        self._share = 0 if layer in structure.shared_input else 0.5 / classifier.head.sides
        with suppress(UnfusableError):
            spec = read_spec(model)[0]
            # The plan of the lower layers must compute those blocks, and no more.
            same = len(spec.layers) == len(structure.blocks) and spec.convolution is None
            if self._on_kernels and below and same and spec.embeddings.words is not None:
                layers = spec.layers[: len(below)]
                lower = spec._replace(layers=layers, final_norm=None, head=None, hidden=True)
                self._runner.engine = Engine(lower, model.device, None, self._backend)
        for module in model.modules():  # however a layer was trained, we need its true derivative
            if isinstance(module, FusedLayer) and (config := module.im_setup.solver.config):
                exact = solver_for(replace(config, backward="unrolled"))
                overriding([module], solver=exact, recompute=True, run=run_unrolled)

    def _request(self, rows: Tensor) -> Request:
        return request_of([tokens for i in rows.tolist() for tokens in self.decisions[i].inputs])

    def _logits(self, classifier: LiveClassifier, rows: Tensor, advance: Advance) -> Tensor:
        decisions = [self.decisions[i] for i in rows.tolist()]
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
        return rows[lengths.cumsum(0) <= _SAMPLE_TOKENS]
