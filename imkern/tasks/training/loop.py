"""The training loop, in one process or in each of several."""

import math
import time
from collections.abc import Sequence
from contextlib import nullcontext
from itertools import groupby
from pathlib import Path
from typing import Any

import torch
from torch import Tensor, nn
from torch.nn.parallel import DistributedDataParallel
from tqdm import tqdm

from imkern.models.classifier import Classifier, Tokens
from imkern.models.patch import overriding
from imkern.solvers.solver import STOCK
from imkern.tasks.training import checkpoint
from imkern.tasks.training.objectives import OBJECTIVES, Pass
from imkern.tasks.training.processes import Processes
from imkern.tasks.training.schedule import MicroBatch, Schedule
from imkern.tasks.training.settings import Training

# Runs that learn stay below 1e2, and `IMConfig.paper()` reaches 1e14.
MAX_GRADIENT_NORM = 1e8
_CLIP, _WEIGHT_DECAY = 1.0, 0.01


class DivergedError(RuntimeError):
    """The loss or its gradient blew up."""


class Loop:
    """It starts from the checkpoint, if there is one. `base` identifies the starting model."""

    def __init__(
        self,
        classifier: Classifier,
        tokens: Sequence[Tokens],
        labels: Sequence[int],
        settings: Training,
        processes: Processes,
        base: str,
        path: Path | None,
    ) -> None:
        assert settings.micro_batches and settings.learning_rate  # noqa: PT018
        self._classifier, self._tokens, self._labels = classifier, tokens, labels
        self._settings, self._processes, self._path = settings, processes, path
        self._rate = settings.learning_rate
        self.schedule = Schedule(
            len(tokens), settings.epochs, settings.batch_size, settings.micro_batches, settings.seed
        )
        self._stock_steps = int(settings.warm_start * self.schedule.steps)
        self._model: Any = classifier.model
        self._optimizer = _optimizer(self._model.to(processes.device))
        self.history = checkpoint.History(base=base)
        if path and path.exists():
            self.history = checkpoint.restore(path, self._model, self._optimizer, base)
        if not processes.agree(len(self.history.losses)):
            raise ValueError("To resume on several machines, all must see the same --out folder.")

    def run(self, checkpoint_seconds: float) -> None:
        processes, history, start = self._processes, self.history, len(self.history.losses)
        wrapped = DistributedDataParallel(self._model) if processes.count > 1 else self._model
        wrapped.train()
        feed = self.schedule.micro_batches(start, processes.rank, processes.count)
        steps = groupby(feed, lambda micro: micro.step)
        shown = {"desc": "Training", "unit": "step", "leave": False, "disable": processes.rank > 0}
        saved = time.monotonic()
        with tqdm(steps, total=self.schedule.steps, initial=start, **shown) as bar:
            for step, (*others, last) in bar:
                began = time.monotonic()
                warming = self._model.modules() if step < self._stock_steps else ()
                with overriding(warming, solver=STOCK, recompute=False):
                    with wrapped.no_sync() if processes.count > 1 else nullcontext():
                        losses = [self._accumulate(wrapped, micro) for micro in others]
                    losses.append(self._accumulate(wrapped, last))
                self._update(step, processes.sum(torch.stack(losses).sum()))
                bar.set_postfix(loss=f"{history.losses[-1]:.3f}", refresh=False)
                history.seconds += time.monotonic() - began
                due = time.monotonic() - saved >= checkpoint_seconds
                if self._path and processes.rank == 0 and due:
                    checkpoint.save(self._path, self._model, self._optimizer, history)
                    saved = time.monotonic()
        wrapped.eval()

    def _accumulate(self, wrapped: nn.Module, micro: MicroBatch) -> Tensor:
        """Adds the micro-batch's gradient, and returns its share of the step's loss."""
        tokens = [self._tokens[i] for i in micro.rows]
        labels = torch.tensor([self._labels[i] for i in micro.rows], device=self._processes.device)
        weight = micro.share * self._processes.count  # DDP takes the mean over processes
        bf16 = self._settings.bf16 or self._processes.bf16
        run = Pass(self._model, wrapped, lambda loss: (weight * loss).backward(), bf16)
        objective = OBJECTIVES[self._settings.adversary]
        torch.manual_seed(micro.seed)
        with self._classifier.padding_of(tokens):
            return micro.share * objective(run, self._classifier.collate(tokens), labels).detach()

    def _update(self, step: int, loss: float) -> None:
        norm = float(nn.utils.clip_grad_norm_(self._model.parameters(), _CLIP))
        if not (math.isfinite(loss) and norm <= MAX_GRADIENT_NORM):
            raise DivergedError(
                f"Training diverged at step {step + 1} of {self.schedule.steps}: "
                f"the loss is {loss:.3g} and its gradient's norm {norm:.3g}. Lower the learning "
                "rate or, if the IM setting is unstable, see what `imkern diagnose` recommends."
            )
        for group in self._optimizer.param_groups:
            group["lr"] = self._rate * self.schedule.rate(step)
        self._optimizer.step()
        self._optimizer.zero_grad()
        self.history.losses.append(loss)
        self.history.gradient_norms.append(norm)


def _optimizer(model: nn.Module) -> torch.optim.Optimizer:
    weights = list(model.parameters())
    groups: Any = [
        {"params": [w for w in weights if w.dim() > 1], "weight_decay": _WEIGHT_DECAY},
        {"params": [w for w in weights if w.dim() <= 1], "weight_decay": 0.0},
    ]
    return torch.optim.AdamW(groups, fused=True)
