"""A folder with a model's graph and tokenizer, which is kept only if onnxruntime agrees."""

from collections.abc import Callable, Iterator
from pathlib import Path
from types import SimpleNamespace
from typing import Any

import onnxruntime
import torch
from torch import Tensor, nn
from transformers import PreTrainedModel

from imkern.data.rows import first_texts
from imkern.files import staged, write_json
from imkern.models import record
from imkern.models.classifier import Classifier
from imkern.models.embedder import Embedder, WithPooling, load_text_model
from imkern.models.heads import MultiLabel
from imkern.models.spelling import lexicon_of
from imkern.models.text_model import Batch
from imkern.tasks.bench.cases import BUILT_IN_TEXT
from imkern.tasks.export.graph import OPSET, write_graph
from imkern.warp.certify import certificate
from imkern.warp.certify.verify import failure, verify

FORMAT, FILE, GRAPH = 1, "export.json", "model.onnx"
TEXTS = 32
AGREEMENT = 1e-3  # relative; rounding gives about 1e-6


class _Logits(nn.Module):
    def __init__(self, model: PreTrainedModel) -> None:
        super().__init__()
        self.model = model

    def forward(self, batch: Batch) -> Tensor:
        logits: Tensor = self.model(**batch, return_dict=True).logits
        return logits


class _Session:
    """The graph, called as a classifier of transformers is."""

    def __init__(self, path: Path, model: PreTrainedModel) -> None:
        self.config, self.device, self.name_or_path = model.config, model.device, GRAPH
        self._session = onnxruntime.InferenceSession(path, providers=["CPUExecutionProvider"])
        self.inputs = [one.name for one in self._session.get_inputs()]

    def __call__(self, **batch: Any) -> Any:
        (output,) = self._session.run(None, {name: batch[name].numpy() for name in self.inputs})
        return SimpleNamespace(logits=torch.from_numpy(output))


@torch.no_grad()
def _difference(module: nn.Module, session: _Session, batches: Iterator[Batch]) -> float:
    ours, theirs = [], []
    for batch in batches:
        pair = module(batch), session(**batch).logits
        real = batch["attention_mask"].bool() if pair[0].dim() == 3 else slice(None)  # a tagger's
        ours.append(pair[0][real])
        theirs.append(pair[1][real])
    return float((torch.cat(ours) - torch.cat(theirs)).norm() / torch.cat(ours).norm())


def _not_carried(model: Classifier | Embedder, certified: bool) -> Iterator[str]:
    if lexicon_of(model.tokenizer):
        yield (
            "spelling. The folder's tokenizer does it after `import imkern.auto`. A runtime that "
            "reads tokenizer.json alone loses it, with any guarantee that rests on it."
        )
    if certified:
        yield "the certificate and the patch, which stay with the model's own folder."
    if isinstance(model, Embedder):
        if any(model.prompts.values()):
            yield "the prompts. Put one before the text; its tokens are pooled with the rest."
    elif isinstance(model.head, MultiLabel) and model.head.thresholds.any():
        yield "the labels' thresholds, which are in config.json."


def export(
    name: str, out: Path, data: Path | None, notify: Callable[[str], object]
) -> dict[str, Any]:
    texts = first_texts(data or BUILT_IN_TEXT, None, TEXTS)
    certified = Path(name, certificate.FILE).is_file()
    length = certificate.read_certificate(Path(name))["max_length"] if certified else None
    model = load_text_model(name, torch.device("cpu"), "auto", length)
    module: nn.Module
    if isinstance(model, Embedder):
        module, output = WithPooling(model.model, model.after).float(), "sentence_embedding"
    else:
        module, output = _Logits(model.model).float(), "logits"
        if model.model.config.pad_token_id is None:
            raise ValueError(f"{name} names no pad_token_id, so its graph could take no batch.")
    tokens = model.encode(texts)[0]
    batches = (model.collate([tokens[i] for i in part]) for part in model.batches(tokens))
    example = model.collate(model.encode([("a b c d e f g",), ("a b",), ("a",)])[0])
    with staged(out) as folder:
        folder.mkdir()
        notify("Tracing the model")
        write_graph(module, example, output, folder / GRAPH)
        notify("Checking it in onnxruntime")
        session = _Session(folder / GRAPH, model.model)
        if not (difference := _difference(module, session, batches)) <= AGREEMENT:
            raise ValueError(
                f"onnxruntime's outputs differ from imkern's by {difference:.1e} of their size, so "
                "nothing was written. If the model has IM connections, they may amplify rounding "
                "on these texts: `imkern diagnose` shows that."
            )
        held = verify(name, "cpu", forms={"onnxruntime": session}) if certified else None
        if held and held["problems"]:
            raise ValueError(failure(held["problems"]))
        found = {
            "format": FORMAT,
            "opset": OPSET,
            "inputs": session.inputs,
            "output": output,
            "max_length": model.max_length,
            "connections": getattr(model.model.config, record.KEY, None),
            "texts": len(texts),
            "difference": difference,
            "certificate": held and {key: held[key] for key in ("rows", "variants", "least_slack")},
            "not_carried": list(_not_carried(model, certified)),
        }
        model.tokenizer.model_max_length = model.max_length
        model.tokenizer.save_pretrained(folder)
        record.stock_config(model.model.config).save_pretrained(folder)
        write_json(folder / FILE, found)
    return found
