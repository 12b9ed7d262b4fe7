"""An edit of one of the head's Linears. Rows are cheap, and a Jacobian has a term or a few."""

from collections.abc import Iterable, Sequence
from contextlib import suppress

import torch
from torch import Tensor, nn

from imkern.on_transformers.calls import with_head_on_top
from imkern.on_transformers.live import LiveClassifier, ModuleRunner, as_array, real_tokens
from imkern.on_transformers.modules import read_spec
from imkern.on_transformers.patch import fuse_stock_layers
from imkern.runtime.engine.frozen import Engine
from imkern.runtime.engine.request import Request
from imkern.runtime.folders.families import UnfusableError
from imkern.runtime.predict.decisions import Floats
from imkern.runtime.predict.runner import GraphLimits, PlanRunner, Runner
from imkern.runtime.predict.text_model import Advance
from imkern.tools.warp.linearise.edit import Edit
from imkern.tools.warp.structure import HeadLayers, Structure, matrix


class HeadInputs(ModuleRunner):
    """Gives the head's input in the place of the logits. A snapshot's plan ends there."""

    def __init__(self, model: nn.Module, head: HeadLayers) -> None:
        super().__init__(model)
        self._head = head

    def snapshot(self, precision: str | None, backend: str, limits: GraphLimits) -> Runner:
        spec, whole = read_spec(model := self.model)
        if whole and spec.head and spec.embeddings.words is not None:
            below = spec.head._replace(steps=spec.head.steps[: -2 if self._head.first else -1])
            engine = Engine(spec.with_head(below), model.device, precision, backend)
            return PlanRunner(model, engine, precision)
        engine = Engine(spec.without_head(), model.device, precision, backend)
        return HeadInputs(with_head_on_top(model, engine.outline, engine), self._head)

    def __call__(self, request: Request) -> Floats:
        """Where no plan has the head, or the model's own rounding counts, its modules run."""
        entry, seen = self.model.get_submodule(self._head.entry), list[Tensor]()
        with entry.register_forward_pre_hook(lambda _, inputs: seen.append(inputs[0])):
            super().__call__(request)
        inputs = as_array(seen.pop())
        return inputs[real_tokens(self.model, request)] if inputs.ndim == 3 else inputs


class HeadEdit(Edit):
    """Each `served` precision's encoder gives the head slightly other inputs, and so is a view."""

    batch_rows = 2048

    def __init__(
        self,
        classifier: LiveClassifier,
        structure: Structure,
        layer: str,
        backend: str,
        served: Sequence[str] = (),
    ) -> None:
        super().__init__(classifier, structure, layer, backend)
        assert structure.head
        self._head, model = structure.head, self._classifier.model
        if self._rounds_like_kernels:
            fuse_stock_layers(model, backend)
        own = classifier.changed(runner=HeadInputs(model, self._head))
        self._encoders = [own, *(own.frozen(precision, backend) for precision in served)]
        self.view_count = len(self._encoders)
        if self._rounds_like_kernels:
            with suppress(UnfusableError):
                self._encoders[0], self.stands_for_model = own.snapshot(None, self._backend), True
        steps = [model.get_submodule(self._head.last)]
        if self._head.first:
            steps = [model.get_submodule(self._head.first), self._head.activation, *steps]
        self.linear = model.get_submodule(layer)
        cut = steps.index(self.linear)
        self._below, self._above = nn.Sequential(*steps[:cut]), nn.Sequential(*steps[cut + 1 :])
        shape = self.view_count, classifier.head.sides, matrix(steps[0]).shape[1]
        self._vectors = self.weight.new_empty(0, *shape)  # the head's inputs for each window

    def _read(self, rows: Tensor, advance: Advance, all_views: bool) -> Tensor:
        windows, found = self._windows.decisions(rows), []
        for encoder in self._encoders if all_views else self._encoders[:1]:
            vectors = encoder.read(windows, self._vectors.shape[-1], advance)
            found.append(torch.from_numpy(vectors).to(self.weight))
        new = torch.stack(found, 1).expand(-1, self.view_count, -1, -1)
        self._vectors = torch.cat([self._vectors, new])
        return self.logits(rows)

    def inputs(self, rows: Tensor) -> Tensor:
        """[windows, views, sides, width]: what the edited Linear is given."""
        return torch.as_tensor(self._below(self._vectors[self._windows.of(rows)]))

    def above(self, outputs: Tensor, rows: Tensor) -> Tensor:
        """[rows, views, classes]: the logits, from that Linear's outputs."""
        return self._windows.logits(self._above(outputs), rows)

    def _forward(self, rows: Tensor) -> Tensor:
        return self.above(self.linear(self.inputs(rows)), rows)

    def _batches(self, rows: Tensor) -> Iterable[list[int]]:
        batches = torch.arange(len(rows)).split(self.batch_rows)
        return (batch.tolist() for batch in batches if len(batch))

    @torch.no_grad()
    def views(self, rows: Tensor) -> Tensor:
        return torch.cat([*map(self._forward, rows.split(self.batch_rows))]).cpu().double()

    def affordable(self, rows: Tensor) -> Tensor:
        return rows[: self.batch_rows]
