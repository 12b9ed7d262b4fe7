"""Whether a run can take its products in bf16."""

import torch
from torch import Tensor
from transformers import PreTrainedModel

from imkern.errors import warn_slower
from imkern.on_transformers.live import Batch
from imkern.runtime import backends
from imkern.runtime.compiled.processor import native_instructions
from imkern.runtime.predict import sixteen_bits
from imkern.tools.training.objectives import Passes

# Of the gradient's norm. On BERT-base, rounding to bf16 moves a gradient by 1 to 20% of that, on
# our kernels and under torch's autocast alike. An unstable inner loop moves it by more than all.
TOLERANCE = 0.25
NARROWEST = 256  # in a narrower model, rounding the operands costs as much as it saves


def is_faster_in_bf16(model: PreTrainedModel, backend: str) -> bool:
    if model.config.hidden_size < NARROWEST:
        return False
    if backends.resolve(backend, model.device) == "cpu":
        return bool(native_instructions("bf16"))
    return "bf16" in sixteen_bits.candidates(str(model.device))


def bf16_error(model: PreTrainedModel, batch: Batch) -> float:
    """How far a gradient in bf16 is from that in fp32, relative to its norm, without dropout.

    It is the gradient of a fixed mix of the logits, since a loss may start at its minimum.
    """
    weights = [weight for weight in model.eval().parameters() if weight.requires_grad]

    def gradients(bf16: bool) -> list[Tensor]:
        logits = Passes(model, model, Tensor.backward, bf16).logits(batch)
        mix = logits.flatten() @ torch.arange(logits.numel(), device=logits.device).cos()
        return [*torch.autograd.grad(mix, weights, materialize_grads=True)]

    exact, rounded = gradients(False), gradients(True)
    apart = torch.nn.utils.get_total_norm([a.sub_(b) for a, b in zip(rounded, exact, strict=True)])
    return float(apart / torch.nn.utils.get_total_norm(exact))


def agrees_in_bf16(model: PreTrainedModel, batch: Batch) -> bool:
    if not (agrees := (error := bf16_error(model, batch)) <= TOLERANCE):
        warn_slower(
            f"In bf16 this model's gradient is {error:.0%} from fp32's, so it trains in fp32"
        )
    return agrees
