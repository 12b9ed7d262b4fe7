"""transformers' loader, with each of the encoder's weights used or refused."""

from collections.abc import Iterable, Iterator
from contextlib import contextmanager
from typing import Any

from safetensors import SafetensorError
from transformers import PreTrainedModel

from imkern.errors import ImkernError
from imkern.runtime.folders.folder import CERTIFICATE, PATCH, Folder
from imkern.runtime.folders.origin import ORIGIN
from imkern.runtime.folders.weights import refuse_missing, refuse_unread, weight_files
from imkern.runtime.storage.files import reading

Report = dict[str, Any]  # transformers' `output_loading_info`


@contextmanager
def loading(folder: Folder, kind: str = "a model") -> Iterator[None]:
    with reading(folder, kind):
        try:
            yield
        except SafetensorError as error:
            raise ImkernError(f"The weights of {folder} are damaged: {error}") from error


def load_pretrained(
    kind: Any, folder: Folder, excused: Iterable[str] = (), **options: Any
) -> tuple[PreTrainedModel, Report]:
    """`kind` is a model's class, or an Auto class. `excused` has keys of the report to pass over.

    The head and the pooler may be new, and another head may be left behind.
    """
    if variant := options.get("variant"):
        folder.file(f"model.{variant}.safetensors")
    else:
        weight_files(folder)
    options |= {"use_safetensors": True, "output_loading_info": True}
    model, report = kind.from_pretrained(str(folder.path), **options)
    _check_encoder(folder, model, report | dict.fromkeys(excused, ()))
    return named(model, folder), report


def named(model: PreTrainedModel, folder: Folder) -> PreTrainedModel:
    """Gives it the folder's name in place of a path in the hub's cache, and records its origin."""
    model.name_or_path = model.config.name_or_path = folder.name
    may_be_repaired = folder.commit or folder.file(CERTIFICATE) or folder.file(PATCH)
    vars(model)[ORIGIN] = folder.address if may_be_repaired else None
    return model


def lacking(report: Report) -> set[str]:
    """The weights that were drawn at random."""
    return {*report["missing_keys"], *(name for name, *_ in report["mismatched_keys"])}


def _check_encoder(folder: Folder, model: PreTrainedModel, report: Report) -> None:
    base, encoder, unread = model.base_model_prefix, model.base_model, report["unexpected_keys"]
    inside = "" if encoder is model else f"{base}."
    missing = {name for name in lacking(report) if name.startswith(inside)}
    refuse_missing(folder, {n for n in missing if not n.startswith(f"{inside}pooler.")}, unread)
    refuse_unread(folder, unread, base, dict(encoder.named_children()))
