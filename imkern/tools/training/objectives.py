"""Losses for one micro-batch: plain, FreeLB (Zhu et al., 2020) and SMART (Jiang et al., 2020).

Each calls `backward` on its terms, and returns the cross-entropy to report.
"""

from collections.abc import Callable, Iterator
from contextlib import ExitStack, contextmanager
from typing import Any, NamedTuple

import torch
from torch import Tensor, nn
from torch.nn.functional import cross_entropy

from imkern.on_transformers.live import Batch

# FreeLB's number of ascent steps, and the L2 norms of a step and of the start, over one text.
_ASCENTS, _ASCENT, _START = 3, 0.1, 0.1
# SMART's starting noise, the max norm of its one step, and its regulariser's weight.
_NOISE, _STEP, _SMOOTHNESS = 1e-5, 1e-3, 1.0


class Passes(NamedTuple):
    """The forward and backward passes that an objective may run."""

    model: Any  # the transformers model
    wrapped: nn.Module  # the same under DDP, which allows one forward pass for each backward pass
    backward: Callable[[Tensor], None]
    bf16: bool = False
    temperature: float = 1.0

    @contextmanager
    def _running(self, delta: Tensor | None) -> Iterator[None]:
        """The context of a forward pass. A backward pass must not run under autocast."""
        with ExitStack() as stack:
            if self.bf16:
                stack.enter_context(torch.autocast(self.model.device.type, torch.bfloat16))
            if delta is not None:
                table = self.model.get_input_embeddings()
                stack.enter_context(table.register_forward_hook(lambda _, __, y: y + delta))
            yield

    def logits(self, batch: Batch, delta: Tensor | None = None) -> Tensor:
        """The model's logits, with `delta` added to the word embeddings."""
        with self._running(delta):
            return torch.as_tensor(self.wrapped(**batch).logits).float()

    def frozen_logits(self, batch: Batch, delta: Tensor) -> Tensor:
        frozen = {name: weight.detach() for name, weight in self.model.named_parameters()}
        with self._running(delta):
            output = torch.func.functional_call(self.model, frozen, (), batch)
        return torch.as_tensor(output.logits).float()

    def ones(self, batch: Batch) -> Tensor:
        """Ones in the shape of the batch's embeddings, and zeros on padding."""
        table = self.model.get_input_embeddings().weight
        return batch["attention_mask"][..., None].to(table.dtype).repeat(1, 1, table.shape[1])


def plain(passes: Passes, batch: Batch, labels: Tensor) -> Tensor:
    loss = cross_entropy(passes.logits(batch) / passes.temperature, labels)
    passes.backward(loss)
    return loss


def _unit(x: Tensor, order: float) -> Tensor:
    norm = torch.linalg.vector_norm(x, order, dim=(1, 2), keepdim=True)
    return torch.as_tensor(x / norm.clamp_min(torch.finfo(x.dtype).tiny))


def freelb(passes: Passes, batch: Batch, labels: Tensor) -> Tensor:
    """The mean gradient along an ascent of the loss in the embeddings."""
    real = passes.ones(batch)
    delta = _START * _unit(real * torch.empty_like(real).uniform_(-1, 1), 2)
    losses = []
    for _ in range(_ASCENTS):
        losses.append(cross_entropy(passes.logits(batch, delta.requires_grad_()), labels))
        passes.backward(losses[-1] / _ASCENTS)
        assert delta.grad is not None
        delta = delta.detach() + _ASCENT * _unit(real * delta.grad, 2)
    return losses[0]


def _symmetric_kl(a: Tensor, b: Tensor) -> Tensor:
    a, b = a.log_softmax(-1), b.log_softmax(-1)
    return ((a.exp() - b.exp()) * (a - b)).sum(-1).mean()


def smart(passes: Passes, batch: Batch, labels: Tensor) -> Tensor:
    """The loss, plus how far the worst small change of the embeddings moves the prediction."""
    real = passes.ones(batch)
    noise = (_NOISE * real * torch.randn_like(real)).requires_grad_()
    with torch.no_grad():
        anchor = passes.frozen_logits(batch, torch.zeros_like(real))
    noisy = passes.frozen_logits(batch, noise)
    (slope,) = torch.autograd.grad(_symmetric_kl(noisy, anchor), noise)
    delta = noise.detach() + _STEP * _unit(real * slope, torch.inf)
    twice = {name: value.repeat(2, 1) for name, value in batch.items()}
    clean, moved = passes.logits(twice, torch.cat([torch.zeros_like(delta), delta])).chunk(2)
    loss = cross_entropy(clean, labels)
    passes.backward(loss + _SMOOTHNESS * _symmetric_kl(moved, clean))
    return loss


OBJECTIVES = {None: plain, "freelb": freelb, "smart": smart, "words": plain}
