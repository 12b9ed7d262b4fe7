"""A model for whole passes: frozen below an edit, and on its live weights from there up."""

from collections.abc import Callable, Sequence
from dataclasses import dataclass
from typing import Any

import numpy
from torch import Tensor

from imkern.on_torch.engine.live import run_live
from imkern.on_transformers.calls import with_head_on_top
from imkern.on_transformers.modules import named_backend, read_spec
from imkern.runtime.arrays import as_tensor
from imkern.runtime.engine.frozen import Engine
from imkern.runtime.engine.request import Request
from imkern.runtime.engine.spec import Embeddings, ModelSpec
from imkern.runtime.folders.families import ALBERT, UnfusableError, served_family


@dataclass(frozen=True)
class SplitEncoder:
    whole: Any
    lower: Engine
    upper: ModelSpec | None  # it takes the lower layers' output in the place of words' vectors
    backend: str

    def model(self, keep: Callable[[Sequence[Tensor]], None] | None) -> Any:
        """`keep` is handed each sequence's output of the lower layers."""

        def run(request: Request, with_head: bool) -> tuple[Tensor, ...]:
            h = as_tensor(self.lower(request)[0])
            if keep:
                real = request.real
                ends = (
                    request.offsets if real is None else numpy.r_[0, real.cumsum()][request.offsets]
                )
                keep(h.split(numpy.diff(ends).tolist()))
            if self.upper is None:
                return (h,)
            return run_live(self.upper, request._replace(vectors=h), h.device, self.backend)

        spec = self.lower.outline
        spec = self.upper._replace(embeddings=spec.embeddings) if self.upper else spec
        return with_head_on_top(self.whole, spec, run)


def split_encoder(model: Any, below: int | None, backend: str) -> SplitEncoder | None:
    """With `below` layers frozen, or all for an edit in the head. None if none can be."""
    try:
        spec = read_spec(model)[0].without_head()
    except UnfusableError:
        return None
    backend = named_backend(model) if backend == "auto" else backend
    if below is None:
        return SplitEncoder(model, Engine(spec, model.device, None, backend), None, backend)
    # Weights that are derived from others would go stale as the edit changes those.
    plain = served_family(model.config) is not ALBERT and spec.layers[0].relative is None
    if not (below and plain):
        return None
    lower = spec._replace(layers=spec.layers[:below], final_norm=None, head=None, hidden=True)
    inputs = Embeddings(None, padding_id=spec.embeddings.padding_id)
    upper = spec._replace(
        width=model.config.hidden_size, embeddings=inputs, layers=spec.layers[below:]
    )
    return SplitEncoder(model, Engine(lower, model.device, None, backend), upper, backend)
