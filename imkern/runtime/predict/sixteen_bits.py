"""A GPU's default precision: 16 bits, if a model's answers in them stay near those in fp32."""

from contextlib import suppress

import numpy

from imkern.errors import warn_slower
from imkern.runtime.arrays import DType, as_dtype
from imkern.runtime.folders.families import UnfusableError
from imkern.runtime.predict.decisions import Floats
from imkern.runtime.predict.text_model import AnyModel, Input, TextModel
from imkern.runtime.text.tokenizer import Tokens

TOLERANCE = 0.02  # of the outputs' relative RMS error
_LONGEST = 512  # tokens in the one long text, whose scores the reference stores


def candidates(device: str) -> tuple[str, ...]:
    """bf16 comes first, since no text makes it overflow. Tensor cores take it from sm_80 on."""
    if not device.startswith("cuda"):
        return ()
    import torch

    return ("bf16", "fp16") if torch.cuda.get_device_capability(device) >= (8, 0) else ("fp16",)


def _probes(model: TextModel) -> list[Input]:
    """Sentences, and all of them as one long text."""
    from imkern.runtime.data.rows import built_in_rows  # slow to import, and a CPU does without

    texts = [row["text"] for row in built_in_rows()]
    *short, (ids, types) = model.encoder.tokens([(text,) for text in (*texts, " ".join(texts))])
    return [*map(Input, short), Input(Tokens(ids[:_LONGEST], types and types[:_LONGEST]))]


def _outputs(model: TextModel, probes: list[Input]) -> Floats:
    return numpy.concatenate(model.run(probes), axis=None, dtype=numpy.float64)


def in_16_bits(model: AnyModel, backend: str) -> AnyModel | None:
    """A snapshot that passed the check. None if none did, or this is no fp32 model on a GPU."""
    precisions = candidates(model.device)
    if not precisions or as_dtype(model.model.dtype) is not DType.FLOAT32:
        return None
    with suppress(UnfusableError):  # which `frozen` then reports
        probes, errors = _probes(model), []
        truth = _outputs(model.snapshot("fp32", "torch"), probes)
        for precision in precisions:
            fast = model.snapshot(precision, backend, graphs=True)
            error = numpy.linalg.norm(_outputs(fast, probes) - truth) / numpy.linalg.norm(truth)
            if error <= TOLERANCE:
                return fast
            errors.append(f"{error:.1%} in {precision}")
            del fast
        warn_slower(
            f"The model's outputs move by {' and '.join(errors)}, which is more than "
            f"{TOLERANCE:.0%}, so it runs in fp32"
        )
    return None
