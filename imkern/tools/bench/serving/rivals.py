"""A model in other runtimes, behind imkern's tokenizer, head and sorting into batches."""

import copy
import sys
import tempfile
from collections.abc import Callable, Sequence
from contextlib import ExitStack, redirect_stdout
from functools import partial
from pathlib import Path
from typing import Any

import torch
from torch import Tensor, nn

from imkern.errors import ImkernError
from imkern.on_transformers.live import Batch, ModuleRunner, as_array, padded, pooled
from imkern.runtime.engine.request import Request
from imkern.runtime.folders.folder import Folder
from imkern.runtime.folders.kinds import has_no_head, is_im_model
from imkern.runtime.predict.decisions import Floats
from imkern.runtime.predict.runner import Runner, request_of
from imkern.runtime.predict.text_model import TextModel
from imkern.runtime.reading import read_live_classifier, read_live_embedder
from imkern.tools.bench import tracing
from imkern.tools.bench.serving.sweep import Contender
from imkern.tools.bench.serving.traffic import Traffic

_DTYPES = {"fp32": torch.float32, "bf16": torch.bfloat16, "fp16": torch.float16}
_CALIBRATION = 300  # texts, as NNCF asks


class _Pooled(nn.Module):
    """An embedder as one module, so that its pooling is in the graph."""

    def __init__(self, encoder: nn.Module, after: nn.Module, prompt_length: int) -> None:
        super().__init__()
        self.encoder, self.after, self._prompt_length = encoder, after, prompt_length

    def forward(self, **batch: Tensor) -> tuple[Tensor]:
        hidden = self.encoder(**batch)[0]
        return (pooled(self.after, hidden, batch["attention_mask"], self._prompt_length),)


class _GraphRunner(Runner):
    pads = True

    def __init__(self, model: Any, graph: tracing.Served) -> None:
        super().__init__(model)
        self._graph = graph

    def __call__(self, request: Request) -> Floats:
        with padded(self.model, request) as batch:
            values = self._graph(**batch)[0]
        # Either way it is a copy, since OpenVINO writes its next output over this one.
        real = batch["attention_mask"].bool()
        return as_array(values[real] if values.dim() == 3 else values.clone())


class Rivals:
    """`files` holds the graphs until it is closed."""

    def __init__(self, folder: Folder, ours: TextModel, traffic: Traffic, files: ExitStack) -> None:
        if is_im_model(folder):
            raise ImkernError(
                f"{folder} has IM connections, which the other runtimes lack. Leave out "
                "--contenders. `imkern export` writes a graph that has them."
            )
        read = read_live_embedder if has_no_head(folder) else read_live_classifier
        live: Any = read(folder, ours.device).runner
        self._model, self._after = live.model.float(), live.after and live.after.float()
        self._ours, self._traffic, self._files = ours, traffic, files

    def entered(self, runtime: str, precisions: Sequence[str]) -> list[Contender]:
        if runtime == "transformers":
            return [Contender.of(runtime, name, self._in_transformers(name)) for name in precisions]
        if self._ours.device != "cpu":
            raise ImkernError(f"{runtime} is timed on the CPU only. Add --device cpu.")
        prepare = {"onnxruntime": self._for_onnxruntime, "openvino": self._for_openvino}[runtime]
        with redirect_stdout(sys.stderr):  # where their tools report their progress
            graphs = prepare(precisions)
        return [
            Contender(runtime, name, partial(self._with_graph, graphs[name])) for name in precisions
        ]

    def _in_transformers(self, precision: str) -> TextModel:
        model, after = copy.deepcopy((self._model, self._after))
        dtype = _DTYPES[precision]
        return self._ours.changed(runner=ModuleRunner(model.to(dtype), after and after.to(dtype)))

    def _with_graph(self, load: Callable[[], tracing.Served]) -> TextModel:
        return self._ours.changed(runner=_GraphRunner(self._model, load()))

    def _windows(self, count: int) -> list[Batch]:
        """From the end of the texts, since those whose answers are compared are from the start."""
        found = []
        for text in self._ours.encode(self._traffic.texts[-count:]):
            with padded(self._model, request_of(text.windows[:1])) as batch:
                found.append(batch)
        return found

    def _to_trace(self) -> tuple[nn.Module, list[str]]:
        """The module, and the names of its inputs."""
        names, prompt_length = [*self._windows(1)[0]], self._ours.encoder.prompt_length
        if self._after is None:
            return self._model, names
        return _Pooled(self._model, self._after, prompt_length), names

    def _for_onnxruntime(self, precisions: Sequence[str]) -> dict[str, partial[tracing.Served]]:
        from imkern.tools.bench import onnx_rival

        folder = Path(self._files.enter_context(tempfile.TemporaryDirectory()))
        paths = {name: folder / f"{name}.onnx" for name in ("fp32", "int8")}
        onnx_rival.export(*self._to_trace(), paths["fp32"])
        if "int8" in precisions:
            onnx_rival.quantize(paths["fp32"], paths["int8"])
        return {name: partial(onnx_rival.load, path) for name, path in paths.items()}

    def _for_openvino(self, precisions: Sequence[str]) -> dict[str, partial[tracing.Served]]:
        from imkern.tools.bench import openvino_rival

        module, names = self._to_trace()
        graphs = dict.fromkeys(precisions, graph := openvino_rival.convert(module, names))
        if "int8" in precisions:
            graphs["int8"] = openvino_rival.quantize(graph, names, self._windows(_CALIBRATION))
        return {
            name: partial(openvino_rival.load, graph, names, bf16=name == "bf16")
            for name, graph in graphs.items()
        }
