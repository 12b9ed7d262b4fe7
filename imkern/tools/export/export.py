"""A folder with a model's graph and tokenizer, which is kept only if onnxruntime agrees."""

from collections.abc import Callable, Collection, Iterator, Sequence
from dataclasses import replace
from pathlib import Path
from types import SimpleNamespace
from typing import Any

import onnxruntime
import torch
from torch import Tensor, nn
from transformers import PreTrainedModel

from imkern.errors import ImkernError
from imkern.on_transformers import record
from imkern.on_transformers.live import Batch, LiveClassifier, LiveModel, pooled
from imkern.runtime.certificates.certificate import Certificate, counts
from imkern.runtime.certificates.margins import Margins
from imkern.runtime.certificates.served import cushion_covers_fp32, mismatches, refuse, without_rows
from imkern.runtime.certificates.stored import published
from imkern.runtime.data.rows import Text
from imkern.runtime.folders.folder import Folder
from imkern.runtime.folders.kinds import has_no_head
from imkern.runtime.folders.record import KEY
from imkern.runtime.predict import flag
from imkern.runtime.predict.classifier import Classifier
from imkern.runtime.predict.heads import Flagged, Labels, Thresholded
from imkern.runtime.predict.vectors import Vectors
from imkern.runtime.reading import read_live_classifier, read_live_embedder
from imkern.runtime.storage.files import staged, write_json
from imkern.tools.export import carried
from imkern.tools.export.graph import OPSET, write_graph

FORMAT = 2  # format 1 left thresholds in the config, and out of the logits
FILE, GRAPH = "export.json", "model.onnx"
TEXTS = 32
AGREEMENT = 1e-3  # relative; rounding gives about 1e-6


class _Logits(nn.Module):
    """Less any `thresholds`."""

    def __init__(self, model: PreTrainedModel, thresholds: Tensor | None = None) -> None:
        super().__init__()
        self.model, self.thresholds = model, None if thresholds is None else nn.Buffer(thresholds)

    def forward(self, batch: Batch) -> Tensor:
        logits: Tensor = self.model(**batch, return_dict=True).logits
        return logits if self.thresholds is None else logits - self.thresholds


class _Vectors(nn.Module):
    def __init__(self, model: LiveModel, head: Vectors) -> None:
        super().__init__()
        self.encoder, self.after, self._head = model.model, carried.later_modules(model), head

    def forward(self, batch: Batch) -> Tensor:
        assert self.after is not None
        vectors = pooled(self.after, self.encoder(**batch)[0], batch["attention_mask"])
        vectors = nn.functional.normalize(vectors) if self._head.normalizes else vectors
        return vectors[:, : self._head.kept_width]


class _Session:
    """The graph in onnxruntime, as the transformers classifier from which it was made."""

    def __init__(self, path: Path, model: PreTrainedModel, thresholds: Tensor) -> None:
        self.config, self.device, self.name_or_path = model.config, model.device, GRAPH
        options = onnxruntime.SessionOptions()
        options.intra_op_num_threads = torch.get_num_threads()
        self._session = onnxruntime.InferenceSession(path, options, ["CPUExecutionProvider"])
        self._thresholds = thresholds
        self.inputs = [node.name for node in self._session.get_inputs()]

    def __call__(self, **batch: Tensor) -> SimpleNamespace:
        (output,) = self._session.run(None, {name: batch[name].numpy() for name in self.inputs})
        return SimpleNamespace(logits=torch.from_numpy(output) + self._thresholds)


def _batches(model: LiveModel, texts: Sequence[Text]) -> Iterator[Batch]:
    tokens = model.encoder.tokens(texts)
    for part in model.batches(tokens):
        with model.padded([tokens[i] for i in part]) as batch:
            yield batch


@torch.no_grad()
def _difference(module: nn.Module, session: _Session, batches: Iterator[Batch]) -> float:
    ours, theirs = [], []
    for batch in batches:
        pair = module(batch), session(**batch).logits
        real = batch["attention_mask"].bool() if pair[0].dim() == 3 else slice(None)  # a tagger's
        ours.append(pair[0][real])
        theirs.append(pair[1][real])
    return float((torch.cat(ours) - torch.cat(theirs)).norm() / torch.cat(ours).norm())


def _not_carried(model: LiveModel, lost: list[str], certified: bool) -> Iterator[str]:
    yield from (f"{setting}. {carried.LOST[setting][1]}" for setting in lost)
    if certified:
        yield "the certificate and the patch, which stay with the model's own folder."
    if model.head.per_token:
        yield f"the entities. It tags the first {model.max_length} tokens, so split longer texts."


def _check_model(certificate: Certificate, model: LiveModel, lost: list[str]) -> None:
    """Raises unless the certificate is for this model.

    Without its rows the margins cannot be measured again. The graph must then compute the certified
    model's answers, apart from fp32 rounding.
    """
    if not isinstance(model, Classifier):
        return refuse(["The model has no classification head."])
    refuse([*mismatches(certificate, model)])
    if "rows" not in certificate and (lost or not cushion_covers_fp32(model)):
        refuse(without_rows("The graph does not compute quite what was certified."))


def _held(certificate: Certificate, model: LiveClassifier, session: _Session) -> dict[str, object]:
    if "rows" not in certificate:
        return counts(certificate) | {"least_slack": None}
    if isinstance(head := model.head, Flagged):  # the graph reads a text once
        model.head = Thresholded(head.classes, head.flag.label, head.threshold)
    margins = Margins(certificate, model)
    margins.run(model.on(session), " in onnxruntime")
    refuse(margins.problems)
    return counts(certificate) | {"least_slack": margins.least_slack}


def export(
    folder: Folder,
    out: Path,
    texts: Sequence[Text],
    notify: Callable[[str], object],
    certificate: Certificate | None = None,
    waived: Collection[str] = (),
) -> dict[str, Any]:
    """Nothing is written unless `certificate` holds in the graph, with the tokenizer beside it.

    `waived` names the settings of `carried.LOST` that the export may go without.
    """
    own = certificate or published(folder)
    model = (read_live_embedder if has_no_head(folder) else read_live_classifier)(folder, "cpu")
    lost = carried.lost_settings(folder, model, waived)
    if certificate:
        _check_model(certificate, model, lost)
    model = model.with_tokenizer(carried.plain_tokenizer(folder, model))
    model = model.changed(encoder=replace(model.encoder, prompt_name=None))
    module: nn.Module
    if isinstance(head := model.head, Vectors):
        module, output = _Vectors(model, head).float(), "sentence_embedding"
        thresholds, activation = torch.zeros(()), None
    else:
        module, output = _Logits(model.model).float(), "logits"
        assert isinstance(head, Labels)
        thresholds, activation = carried.thresholds_of(head), head.activation
        if model.model.config.pad_token_id is None:
            raise ImkernError(f"{folder} names no pad_token_id, so its graph could take no batch.")
    batches = _batches(model, texts)
    example = next(_batches(model, [("a b c d e f g",), ("a b",), ("a",)]))
    with staged(out) as draft:
        draft.mkdir()
        notify("Tracing the model")
        traced = _Logits(model.model, thresholds) if thresholds.any() else module
        write_graph(traced, example, output, draft / GRAPH)
        notify("Checking it in onnxruntime")
        session = _Session(draft / GRAPH, model.model, thresholds)
        if not (difference := _difference(module, session, batches)) <= AGREEMENT:
            raise ImkernError(
                f"onnxruntime's outputs differ from imkern's by {difference:.1e} of their size, so "
                "nothing was written. If the model has IM connections, they may amplify rounding "
                "on these texts: `imkern diagnose` shows that."
            )
        held = None
        if certificate and isinstance(model, LiveClassifier):
            held = _held(certificate, model, session)
        found = {
            "format": FORMAT,
            "opset": OPSET,
            "inputs": session.inputs,
            "output": output,
            "subtracted": thresholds.tolist() if thresholds.any() else None,
            "activation": activation,
            "prompts": carried.prompts_of(model),
            "max_length": model.max_length,
            "connections": getattr(model.model.config, KEY, None),
            "texts": len(texts),
            "difference": difference,
            "certificate": held,
            "not_carried": list(_not_carried(model, lost, own is not None)),
        }
        model.tokenizer.save_pretrained(draft)
        config = record.stock_config(model.model.config)
        for key in "thresholds", flag.KEY:  # or a reader would apply the threshold twice
            vars(config).pop(key, None)
        config.save_pretrained(draft)
        write_json(draft / FILE, found)
    return found
