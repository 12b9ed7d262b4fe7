"""A GPU's default precision: 16 bits, with fp32 for the texts on which they could mislead."""

from collections.abc import Sequence
from contextlib import suppress

import numpy
from numpy.typing import NDArray

from imkern.errors import warn_slower
from imkern.runtime.arrays import DType, as_dtype
from imkern.runtime.engine.request import Request
from imkern.runtime.folders.families import UnfusableError
from imkern.runtime.predict.decisions import Floats, gaps
from imkern.runtime.predict.heads import Flagged, Head, MultiLabel, Thresholded
from imkern.runtime.predict.runner import Runner
from imkern.runtime.predict.text_model import AnyModel, Input, TextModel
from imkern.runtime.text.tokenizer import Tokens

Flags = NDArray[numpy.bool_]

TOLERANCE = 0.02  # of the outputs' relative RMS error
# How far a lead may move, as a multiple of the probes' worst error. Texts near a boundary move
# most: DistilBERT's closest SST-2 rows moved by 2.5 times that error in fp16, and 5.5 in bf16.
_SAFETY = 16
_LONGEST = 512  # tokens in the one long text


def candidates(device: str) -> tuple[str, ...]:
    """fp16 comes first, since it errs eight times less. Tensor cores take bf16 from sm_80 on."""
    if not device.startswith("cuda"):
        return ()
    import torch

    return ("fp16", "bf16") if torch.cuda.get_device_capability(device) >= (8, 0) else ("fp16",)


def _near_a_threshold(head: Head, logits: Floats, rounding: float) -> Flags:
    """For each window's logits, whether an error of `rounding` could move it across."""
    near: Flags = numpy.zeros(len(logits), bool)
    if isinstance(head, MultiLabel):
        near |= (abs(logits - head.thresholds) <= rounding).any(1)
    elif isinstance(head, Thresholded):
        above = gaps(logits, numpy.full(len(logits), head.index)) - head.threshold
        # A text's threshold rises with the number of its windows, which a request does not tell.
        rise = max(head.flag.corrections, default=0) if isinstance(head, Flagged) else 0
        near |= (-rounding <= above) & (above <= rise + rounding)
    return near


class WithExactTwin(Runner):
    """Answers in 16 bits, and again in fp32 for a text that overflows or is near a threshold."""

    def __init__(self, fast: Runner, exact: Runner, head: Head, rounding: float) -> None:
        super().__init__(fast.model, fast.precision, fast.engine)
        self.pads, self.callers = fast.pads, fast.callers
        self._fast, self._exact, self._head, self._rounding = fast, exact, head, rounding

    def __call__(self, request: Request) -> Floats:
        rows = self._fast(request)
        with numpy.errstate(invalid="ignore"):
            doubtful = _near_a_threshold(self._head, rows, self._rounding)
        doubtful |= ~numpy.isfinite(rows).all(1)
        if not doubtful.any():
            return rows
        lengths = numpy.diff(request.offsets)
        owners = numpy.arange(len(lengths)).repeat(lengths)
        by_token = request.every_token or self._head.per_token
        texts = numpy.isin(numpy.arange(len(lengths)), owners[doubtful]) if by_token else doubtful
        tokens = texts[owners]
        again = request._replace(
            offsets=numpy.concatenate([[0], lengths[texts].cumsum()]),
            ids=request.ids[tokens],
            types=None if request.types is None else request.types[tokens],
            skipped=None if request.skipped is None else request.skipped[texts],
        )
        rows[tokens if by_token else texts] = self._exact(again)
        return rows


def _probes(model: TextModel) -> list[Input]:
    """Sentences, and all of them as one long text."""
    from imkern.runtime.data.rows import built_in_rows  # slow to import, and a CPU does without

    texts = [row["text"] for row in built_in_rows()]
    *short, (ids, types) = model.encoder.tokens([(text,) for text in (*texts, " ".join(texts))])
    return [*map(Input, short), Input(Tokens(ids[:_LONGEST], types and types[:_LONGEST]))]


def _outputs(model: TextModel, probes: list[Input]) -> Floats:
    return numpy.concatenate(model.run(probes), axis=None, dtype=numpy.float64)


def in_16_bits(model: AnyModel, precisions: Sequence[str], backend: str) -> AnyModel | None:
    """A snapshot in the first of `precisions` that passes the check, if the model is in fp32."""
    if not precisions or as_dtype(model.model.dtype) is not DType.FLOAT32:
        return None
    with suppress(UnfusableError):  # which `frozen` then reports
        probes, exact, errors = _probes(model), model.snapshot("fp32", backend), []
        truth = _outputs(exact, probes)
        for precision in precisions:
            fast = model.snapshot(precision, backend, graphs=True)
            moved = abs(_outputs(fast, probes) - truth)
            if (error := numpy.linalg.norm(moved) / numpy.linalg.norm(truth)) <= TOLERANCE:
                rounding = _SAFETY * float(moved.max())
                both = WithExactTwin(fast.runner, exact.runner, model.head, rounding)
                return model.changed(runner=both)
            errors.append(f"{error:.1%} in {precision}")
            del fast
        warn_slower(
            f"The model's outputs move by {' and '.join(errors)}, which is more than "
            f"{TOLERANCE:.0%}, so it runs in fp32"
        )
    return None
