"""transformers' Trainer, on our schedule, objectives and checkpoints."""

import math
import time
from collections.abc import Iterator, Sequence
from contextlib import ExitStack
from pathlib import Path
from typing import Any

import torch
import transformers
from torch import Tensor
from torch.utils.data import DataLoader, IterableDataset
from tqdm import tqdm

from imkern.models.classifier import Classifier, Tokens
from imkern.models.patch import overriding
from imkern.solvers.solver import STOCK
from imkern.tasks.training import checkpoint
from imkern.tasks.training.objectives import OBJECTIVES, Pass
from imkern.tasks.training.schedule import Schedule
from imkern.tasks.training.settings import Training

# Runs that learn stay below 1e2, and `IMConfig.paper()` reaches 1e14.
MAX_GRADIENT_NORM = 1e8
_CLIP, _WEIGHT_DECAY = 1.0, 0.01


class DivergedError(RuntimeError):
    """The loss or its gradient blew up."""


class _Feed(IterableDataset[dict[str, Any]]):
    """This process's micro-batches for the rest of the run, as one epoch of Trainer's."""

    def __init__(self, schedule: Schedule, start: int, rank: int, processes: int) -> None:
        self._schedule, self._place = schedule, (start, rank, processes)

    def __len__(self) -> int:
        start, _, processes = self._place
        return (self._schedule.steps - start) * self._schedule.parts // processes

    def __iter__(self) -> Iterator[dict[str, Any]]:
        return ({"micro": micro} for micro in self._schedule.micro_batches(*self._place))


class _Watch(transformers.TrainerCallback):
    """Clips and records each step, stops a run that blows up, and saves checkpoints."""

    def __init__(self, trainer: "Trainer", path: Path | None, every: float) -> None:
        self._trainer, self._path, self._every = trainer, path, every
        self._saved = self._stepped = time.monotonic()
        self.loss: Any = 0.0
        self.bar = tqdm(
            desc="Training",
            unit="step",
            total=trainer.schedule.steps,
            initial=len(trainer.history.losses),
            leave=False,
            disable=not trainer.args.should_save,
        )

    def on_pre_optimizer_step(self, *_: Any, **kwargs: Any) -> None:
        trainer, history = self._trainer, self._trainer.history
        norm = float(torch.nn.utils.clip_grad_norm_(kwargs["model"].parameters(), _CLIP))
        loss, self.loss = float(trainer.accelerator.reduce(self.loss, "sum")), 0.0
        if not (math.isfinite(loss) and norm <= MAX_GRADIENT_NORM):
            raise DivergedError(
                f"Training diverged at step {len(history.losses) + 1} of {trainer.schedule.steps}: "
                f"the loss is {loss:.3g} and its gradient's norm {norm:.3g}. Lower the learning "
                "rate or, if the IM setting is unstable, see what `imkern diagnose` recommends."
            )
        history.losses.append(loss)
        history.gradient_norms.append(norm)
        self.bar.set_postfix(loss=f"{loss:.3f}", refresh=False)
        self.bar.update()

    def on_step_end(self, args: Any, *_: Any, **kwargs: Any) -> None:
        history, now = self._trainer.history, time.monotonic()
        history.seconds += now - self._stepped
        if self._path and args.should_save and now - self._saved >= self._every:
            checkpoint.save(self._path, kwargs["model"], kwargs["optimizer"], history)
            self._saved = time.monotonic()
        self._stepped = time.monotonic()


def arguments(device: torch.device, scratch: str, **others: Any) -> transformers.TrainingArguments:
    """Making them joins this process to the others that torchrun or accelerate started."""
    args = transformers.TrainingArguments(
        scratch,
        use_cpu=device.type == "cpu",
        num_train_epochs=1,
        max_grad_norm=0,  # `_Watch` clips
        save_strategy="no",
        logging_strategy="no",
        report_to="none",
        disable_tqdm=True,
        ddp_find_unused_parameters=False,
        **others,
    )
    args._n_gpu = min(args.n_gpu, 1)  # or one process would spread over GPUs by DataParallel
    return args


class Trainer(transformers.Trainer):
    def __init__(
        self,
        classifier: Classifier,
        tokens: Sequence[Tokens],
        labels: Sequence[int],
        settings: Training,
        args: transformers.TrainingArguments,
        checkpoint_path: Path | None = None,
        checkpoint_seconds: float = math.inf,
    ) -> None:
        assert settings.micro_batches and settings.learning_rate  # noqa: PT018
        self._classifier, self._tokens, self._labels = classifier, tokens, labels
        self._objective = OBJECTIVES[settings.adversary]
        self.schedule = Schedule(
            len(tokens), settings.epochs, settings.batch_size, settings.micro_batches, settings.seed
        )
        self._stock_steps = int(settings.warm_start * self.schedule.steps)
        model: Any = classifier.model
        optimizer = _optimizer(model.to(args.device), settings.learning_rate)
        self.history = checkpoint.History()
        if checkpoint_path and checkpoint_path.exists():
            self.history = checkpoint.restore(checkpoint_path, model, optimizer)
        start = len(self.history.losses)
        rates = torch.optim.lr_scheduler.LambdaLR(
            optimizer, lambda step: self.schedule.rate(start + step)
        )
        args.gradient_accumulation_steps = settings.micro_batches // args.world_size
        self._feed = _Feed(self.schedule, start, args.process_index, args.world_size)
        super().__init__(model, args, train_dataset=self._feed, optimizers=(optimizer, rates))
        starts = self.accelerator.gather(torch.tensor([start], device=args.device))
        if len(set(starts.tolist())) > 1:
            raise ValueError("To resume on several machines, all must see the same --out folder.")
        self.remove_callback(transformers.PrinterCallback)
        self._watch = _Watch(self, checkpoint_path, checkpoint_seconds)
        self.add_callback(self._watch)

    def run(self) -> None:
        with self._watch.bar:
            if len(self._feed):
                self.train()

    def get_train_dataloader(self) -> DataLoader[Any]:
        return DataLoader(self._feed, batch_size=None)

    def _as_stock(self, wanted: bool) -> ExitStack:
        layers = self._classifier.model.modules() if wanted else ()
        return overriding(layers, solver=STOCK, recompute=False)

    def training_step(self, model: Any, inputs: Any, *_: Any, **__: Any) -> Tensor:
        step, rows, share, seed = inputs["micro"]
        tokens = [self._tokens[i] for i in rows]
        labels = torch.tensor([self._labels[i] for i in rows], device=self.args.device)
        weight = share * self.args.world_size  # DDP takes the mean over processes
        run = Pass(self._classifier.model, model.train(), lambda loss: (weight * loss).backward())
        torch.manual_seed(seed)
        with self._classifier.padding_of(tokens), self._as_stock(step < self._stock_steps):
            loss = self._objective(run, self._classifier.collate(tokens), labels)
        self._watch.loss += share * loss.detach()
        return loss.detach()


def _optimizer(model: torch.nn.Module, rate: float) -> torch.optim.Optimizer:
    weights = list(model.parameters())
    groups: Any = [
        {"params": [w for w in weights if w.dim() > 1], "weight_decay": _WEIGHT_DECAY},
        {"params": [w for w in weights if w.dim() <= 1], "weight_decay": 0.0},
    ]
    return torch.optim.AdamW(groups, rate, fused=True)
