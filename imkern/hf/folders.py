"""What a saved model's files say of it. Nothing here builds a model, or imports its classes."""

import re
from collections.abc import Iterable, Sequence
from contextlib import suppress
from typing import Any

from safetensors import SafetensorError, safe_open
from transformers import CONFIG_MAPPING, PreTrainedConfig

from imkern.errors import ImkernError
from imkern.files import reading
from imkern.folders.folder import ADAPTER_CONFIG, CONFIG, MODULES, Folder
from imkern.hf import lora, record
from imkern.hf.families import IM_PREFIX, supported_family
from imkern.solvers.config import IMConfig

HUB_OPTIONS = (
    *("cache_dir", "force_download", "local_files_only", "proxies", "token"),
    *("revision", "subfolder"),
)
# Early classifiers still name the head that they were pretrained with. Their weights decide.
_OTHER_HEAD = re.compile(r"For(?!MaskedLM|CausalLM|PreTraining)[A-Z]")
_HEAD = re.compile(r"(classifier|score|classification_head|logits_proj)\.")  # in weights' names


def is_im_model(folder: Folder) -> bool:
    """Whether `from_pretrained` is the way to load it, whatever its family."""
    if (adapter := folder.json(ADAPTER_CONFIG)) is not None:
        return lora.ADAPTER_KEY in adapter
    fields = config_fields(folder)
    return record.KEY in fields or str(fields.get("model_type")).startswith(IM_PREFIX)


def read_config(folder: Folder) -> tuple[PreTrainedConfig, IMConfig | None]:
    """A saved model's stock config, and its IM settings if it has any."""
    return parse_config(folder, config_fields(folder))


def config_fields(folder: Folder) -> dict[str, Any]:
    if not (path := folder.file(CONFIG)):
        raise FileNotFoundError(f"{folder} has no {CONFIG}: it is not a saved model.")
    with reading(folder, "a model"):
        return {**PreTrainedConfig.get_config_dict(path.parent)[0]}


def find_file(path: Any, name: str, revision: str | None = None) -> str | None:
    return str(found) if (found := Folder.open(path, revision).file(name)) else None


def read_json(path: Any, name: str) -> Any:
    return Folder.open(path).json(name)


def parse_config(path: object, fields: dict[str, Any]) -> tuple[PreTrainedConfig, IMConfig | None]:
    model_type = str(fields.pop("model_type", None))
    family, settings = model_type.removeprefix(IM_PREFIX), None
    if record.KEY in fields or model_type != family:
        supported_family(model_type, str(path))
        settings = record.read_settings(fields.pop(record.KEY, None))
        fields |= record.activations_in(fields)
        if model_type == family:
            record.warn_of_ambiguity(path, "an IM model")
    elif family not in CONFIG_MAPPING:
        raise ImkernError(
            f"{path} has the model type {family!r}, which transformers does not know."
        )
    with reading(path, "a model"):
        return CONFIG_MAPPING[family].from_dict(fields), settings


def is_tagger(architectures: Iterable[str]) -> bool:
    return any(kind.endswith("ForTokenClassification") for kind in architectures)


def other_head(architectures: Sequence[str], tagger: bool) -> str | None:
    """The saved class, if its head is neither the wanted one nor that of pretraining."""
    own = "TokenClassification" if tagger else "SequenceClassification"
    if any(own in kind for kind in architectures):
        return None
    return next(filter(_OTHER_HEAD.search, architectures), None)


def has_no_head(folder: Folder) -> bool:
    """Whether it was saved as an encoder alone, or with the head that it was pretrained with."""
    if folder.file(ADAPTER_CONFIG):
        return False
    if any(map(_OTHER_HEAD.search, read_config(folder)[0].architectures or ())):
        return False
    return bool(folder.file(MODULES)) or not any(map(_HEAD.match, _weight_names(folder)))


def _weight_names(folder: Folder) -> list[str]:
    with suppress(SafetensorError):  # loading says what is wrong
        return [name for path in folder.weight_files() for name in [*safe_open(path, "pt").keys()]]
    return []
