"""The training loop, in one process or in each of several."""

import math
import time
from collections.abc import Sequence
from contextlib import nullcontext
from itertools import groupby
from pathlib import Path
from typing import Any, NamedTuple

import torch
from torch import Tensor, nn
from torch.nn.parallel import DistributedDataParallel

from imkern.on_transformers.live import LiveClassifier
from imkern.on_transformers.patch import overriding
from imkern.runtime.progress import progress_bar
from imkern.runtime.solvers.solver import STOCK
from imkern.runtime.text.tokenizer import Tokens
from imkern.tools.training import checkpoint, precision
from imkern.tools.training.machine import Machine
from imkern.tools.training.objectives import OBJECTIVES, Passes
from imkern.tools.training.processes import Processes
from imkern.tools.training.schedule import MicroBatch, Schedule
from imkern.tools.training.settings import Training
from imkern.tools.training.words import PERIOD, WordSearch

# Runs that learn stay below 1e2, and `IMConfig.paper()` reaches 1e14.
MAX_GRADIENT_NORM = 1e8
_CLIP, _WEIGHT_DECAY = 1.0, 0.01


class DivergedError(RuntimeError):
    """The loss or its gradient blew up."""


class Examples(NamedTuple):
    tokens: Sequence[Tokens]
    targets: Tensor  # for each row, a label, or probabilities multiplied by the row's weight
    temperature: float = 1.0
    search: WordSearch | None = None


class Loop:
    """Resumes from the checkpoint at `path`, if there is one. `base` is the model's checksum."""

    def __init__(
        self,
        classifier: LiveClassifier,
        examples: Examples,
        settings: Training,
        machine: Machine,
        processes: Processes,
        base: str,
        path: Path | None,
    ) -> None:
        assert settings.micro_batches and settings.learning_rate  # noqa: PT018
        self._classifier, self._examples = classifier, examples
        self._settings, self._processes, self._path = settings, processes, path
        self._rate = settings.learning_rate
        rows, parts = len(examples.tokens), settings.micro_batches
        self.schedule = Schedule(rows, settings.epochs, settings.batch_size, parts, settings.seed)
        self._stock_steps = int(settings.warm_start * self.schedule.steps)
        self._model: Any = classifier.model
        self._optimizer = _optimizer(self._model.to(processes.device))
        self._checkpoint_seconds = machine.checkpoint_seconds
        # It is judged on the weights that the run begins with, so a resumed run decides alike.
        self.bf16 = settings.bf16 or processes.bf16 or self._takes_bf16(machine)
        self.progress = checkpoint.Progress(base=base)
        if path and path.exists():
            self.progress = checkpoint.restore(path, self._model, self._optimizer, base)
        processes.check_same_progress(len(self.progress.losses))

    def _takes_bf16(self, machine: Machine) -> bool:
        agrees = machine.tries_bf16 and precision.is_faster_in_bf16(self._model, machine.backend)
        if agrees:
            rows = next(iter(self.schedule.micro_batches(0, 0, 1))).rows
            with self._classifier.padded([self._examples.tokens[i] for i in rows]) as batch:
                agrees = precision.agrees_in_bf16(self._model, batch)
        votes = torch.tensor(float(agrees), device=self._processes.device)
        return self._processes.sum(votes) == self._processes.count

    def run(self, dropout: bool = True) -> None:
        processes, progress, start = self._processes, self.progress, len(self.progress.losses)
        wrapped = DistributedDataParallel(self._model) if processes.count > 1 else self._model
        wrapped.train(dropout)
        feed = self.schedule.micro_batches(start, processes.rank, processes.count)
        # A search uses the weights from the start of its period, so a run can resume only there.
        period = PERIOD if self._examples.search else 1
        shown = {"initial": start, "disable": processes.rank > 0}
        saved = time.monotonic()
        with progress_bar("Training", self.schedule.steps, "step", **shown) as bar:
            for _, micro_batches in groupby(feed, lambda micro: micro.step // period):
                began = time.monotonic()
                batches = self._with_tokens([*micro_batches])
                for step, parts in groupby(batches, lambda batch: batch[0].step):
                    self._step(wrapped, step, [*parts])
                    bar.set_postfix(loss=f"{progress.losses[-1]:.3f}", refresh=False)
                    bar.update()
                progress.seconds += time.monotonic() - began
                due = time.monotonic() - saved >= self._checkpoint_seconds
                if self._path and processes.rank == 0 and due:
                    checkpoint.save(self._path, self._model, self._optimizer, progress)
                    saved = time.monotonic()
        wrapped.eval()

    def keep_weights(self) -> None:
        """Saves the final weights as a checkpoint, without the optimiser's state."""
        self._optimizer.state.clear()
        if self._path and self._processes.rank == 0:
            checkpoint.save(self._path, self._model, self._optimizer, self.progress)

    def _with_tokens(
        self, micro_batches: list[MicroBatch]
    ) -> list[tuple[MicroBatch, list[Tokens]]]:
        """With a search, a micro-batch has each row twice: as it is, and at its worst."""
        tokens, targets, temperature, search = self._examples
        if not search:
            return [(micro, [tokens[row] for row in micro.rows]) for micro in micro_batches]
        worst = search(self._classifier, micro_batches, targets, temperature)
        return [
            (
                micro._replace(rows=2 * micro.rows),
                [tokens[row] for row in micro.rows] + [worst[micro.step, r] for r in micro.rows],
            )
            for micro in micro_batches
        ]

    def _step(self, wrapped: Any, step: int, parts: list[tuple[MicroBatch, list[Tokens]]]) -> None:
        warming = self._model.modules() if step < self._stock_steps else ()
        with overriding(warming, solver=STOCK, recompute=False):
            with wrapped.no_sync() if self._processes.count > 1 else nullcontext():
                losses = [self._accumulate(wrapped, *part) for part in parts[:-1]]
            losses.append(self._accumulate(wrapped, *parts[-1]))
        self._update(step, self._processes.sum(torch.stack(losses).sum()))

    def _accumulate(self, wrapped: nn.Module, micro: MicroBatch, tokens: list[Tokens]) -> Tensor:
        """Adds the micro-batch's gradient, and returns its share of the step's loss."""
        targets = self._examples.targets[micro.rows].to(self._processes.device)
        weight = micro.share * self._processes.count  # DDP takes the mean over processes
        bf16, temperature = self.bf16, self._examples.temperature
        passes = Passes(self._model, wrapped, lambda x: (weight * x).backward(), bf16, temperature)
        objective = OBJECTIVES[self._settings.adversary]
        torch.manual_seed(micro.seed)
        with self._classifier.padded(tokens) as batch:
            loss = objective(passes, batch, targets)
        return micro.share * loss.detach()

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
        self.progress.losses.append(loss)
        self.progress.gradient_norms.append(norm)


def _optimizer(model: nn.Module) -> torch.optim.Optimizer:
    weights = list(model.parameters())
    groups: list[dict[str, object]] = [
        {"params": [w for w in weights if w.dim() > 1], "weight_decay": _WEIGHT_DECAY},
        {"params": [w for w in weights if w.dim() <= 1], "weight_decay": 0.0},
    ]
    return torch.optim.AdamW(groups, fused=True)
