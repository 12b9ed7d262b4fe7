"""Loading a saved model, with its IM connections if it has any."""

import os
from collections.abc import Iterable
from typing import Any

import transformers
from transformers import PreTrainedConfig, PreTrainedModel

from imkern.errors import ImkernError
from imkern.on_transformers import lora
from imkern.on_transformers.folders import HUB_OPTIONS, parse_config
from imkern.on_transformers.patch import apply, fuse
from imkern.on_transformers.pretrained import load_pretrained
from imkern.runtime import backends
from imkern.runtime.folders.config import config_fields
from imkern.runtime.folders.folder import ADAPTER_CONFIG, ADAPTER_WEIGHTS, Folder, Source
from imkern.runtime.folders.record import ADAPTER_KEY

_ADAPTER_OPTIONS = (
    *("adapter_name", "is_trainable", "autocast_adapter_dtype"),
    *("ephemeral_gpu_offload", "torch_device"),
)
# A config has attributes of these names too, but they mean more to the loader: dtype may be "auto".
_LOADER_OPTIONS = ("dtype", "torch_dtype", "quantization_config")
_PEFT_HEADS = {
    "FEATURE_EXTRACTION": "AutoModel",
    "SEQ_CLS": "AutoModelForSequenceClassification",
    "TOKEN_CLS": "AutoModelForTokenClassification",
    "QUESTION_ANS": "AutoModelForQuestionAnswering",
    "CAUSAL_LM": "AutoModelForCausalLM",
    "SEQ_2_SEQ_LM": "AutoModelForSeq2SeqLM",
}


def from_pretrained(
    path: Source,
    backend: str = "auto",
    *,
    recompute: bool | None = None,
    **kwargs: Any,
) -> Any:
    """Load a model with the head, and any IM settings, that `save_pretrained` recorded.

    A saved peft adapter comes back as a PeftModel, on the base model that it names.

    Args:
        path: A folder or a hub name.
        backend: As in `apply`. A model with no IM connections stays transformers' own, unless a
            back end is named: it is then fused, as by `fuse`.
        recompute: As in `apply`.
        **kwargs: For transformers' `from_pretrained`, such as `dtype`, `revision` or
            `output_loading_info`. For an adapter also peft's, such as `is_trainable`.
    """
    backends.check_name(backend)
    if kwargs.pop("use_safetensors", None) is False:
        raise ImkernError("use_safetensors=False asks for a pickle, and imkern loads none.")
    hub, for_peft = _take(kwargs, HUB_OPTIONS), _take(kwargs, _ADAPTER_OPTIONS)
    options, wants_report = _take(kwargs, _LOADER_OPTIONS), kwargs.pop("output_loading_info", False)
    adapter = (folder := Folder.open(path, **hub)).json(ADAPTER_CONFIG)
    base = folder if adapter is None else base_of(folder, adapter, hub)
    fields = (adapter or {}).get(ADAPTER_KEY) or config_fields(base)
    config, settings = parse_config(path, fields)

    def connected(model: Any) -> Any:
        if settings is not None:
            return apply(model, settings, backend, recompute=recompute)
        return model if backend == "auto" else fuse(model, backend)

    resized = kwargs.keys() & {"num_hidden_layers", "n_layers"}
    config, kwargs = config.from_dict(config.to_dict(), return_unused_kwargs=True, **kwargs)
    kind = _model_class(path, config, adapter)
    # A caller who changes the number of layers, or lets sizes differ, has asked for that.
    excused = ["mismatched_keys", *(("missing_keys", "unexpected_keys") if resized else ())]
    model, report = load_pretrained(kind, base, excused, config=config, **options | kwargs)
    if adapter is not None:
        from peft import PeftModel

        adapter_config = lora.stock_adapter_config(adapter)
        model = PeftModel.from_pretrained(
            model, str(folder.path), config=adapter_config, **for_peft
        )
        report = _without_saved_modules(report, model.get_base_model())
    return (connected(model), report) if wants_report else connected(model)


def _take(kwargs: dict[str, Any], names: Iterable[str]) -> dict[str, Any]:
    """Removes these options from `kwargs`, and returns those that are not None."""
    return {name: value for name in names if (value := kwargs.pop(name, None)) is not None}


def base_of(path: Folder, adapter: dict[str, Any], hub: dict[str, Any]) -> Folder:
    if not path.file(ADAPTER_WEIGHTS):
        raise FileNotFoundError(
            f"{path} has no adapter_model.safetensors. imkern loads no pickles."
        )
    if not (name := adapter.get("base_model_name_or_path")):
        raise ImkernError(
            f"The adapter {path} names no base model. Save that model, and give its folder as "
            "base_model_name_or_path in adapter_config.json."
        )
    shared = {key: hub[key] for key in hub.keys() - {"subfolder", "revision"}}
    revision = None if os.path.isdir(name) else adapter.get("revision")
    return Folder.open(name, revision, **shared)


def _without_saved_modules(report: dict[str, Any], model: PreTrainedModel) -> dict[str, Any]:
    """What the base model lacked is not lacking if the adapter brought it, as it does a head."""
    saved = tuple(
        f"{name}." for name, part in model.named_modules() if "modules_to_save" in part._modules
    )
    return report | {
        "missing_keys": {key for key in report["missing_keys"] if not key.startswith(saved)},
        "mismatched_keys": {
            entry for entry in report["mismatched_keys"] if not entry[0].startswith(saved)
        },
    }


def _model_class(path: object, config: PreTrainedConfig, adapter: dict[str, Any] | None) -> Any:
    name = config.architectures[0] if config.architectures else None
    if adapter is not None and ADAPTER_KEY not in adapter:
        # The config is then the base model's, whose head may be another than the adapter's.
        if head := _PEFT_HEADS.get(adapter.get("task_type") or ""):
            return getattr(transformers, head)
        name = (adapter.get("auto_mapping") or {}).get("base_model_class", name)
    if name is None:
        return transformers.AutoModel
    kind = getattr(transformers, name, None)
    if not (isinstance(kind, type) and issubclass(kind, PreTrainedModel)):
        raise ImkernError(
            f"{path} holds a {name}, which is not one of transformers' classes. "
            f"Import imkern.auto, then load it with {name}.from_pretrained."
        )
    return kind
