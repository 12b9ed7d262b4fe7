"""A folder of sentence-transformers: its settings, and the modules that follow its encoder."""

from collections.abc import Container, Mapping, Sequence
from typing import Any, NamedTuple

from imkern.errors import ImkernError
from imkern.runtime.contract import Norm
from imkern.runtime.engine.spec import Dense, HeadSpec, Normalize, Step
from imkern.runtime.folders.families import UnfusableError
from imkern.runtime.folders.folder import CONFIG, MODULES, Folder
from imkern.runtime.folders.weights import read_weights, refuse_missing, refuse_unread, weight_files

_AFTER_ENCODER = ("Pooling", "Dense", "LayerNorm", "Normalize")
_WITH_WEIGHTS = ("Dense", "LayerNorm")
_ENCODER_FILES = ("sentence_bert_config.json", "tokenizer_config.json", "tokenizer.json")
_NO_PROMPTS = {"query": "", "document": ""}
_TASK_SETTINGS = ("query_length", "document_length", "query_expansion")
_HARMLESS: dict[str, Container[Any]] = {
    "truncation": (True, "longest_first", "only_first"),
    "padding": (True, "longest", "max_length"),
    "padding_side": ("right",),
    "pad_to_multiple_of": (None, *range(1, 1025)),
    "add_special_tokens": (True,),
    "return_tensors": ("pt",),
}
# Each mode's name in the contract, and its flag in the files of earlier versions, in their order.
_POOLINGS = {
    "cls": ("first", "cls_token"),
    "max": ("max", "max_tokens"),
    "mean": ("mean", "mean_tokens"),
    "mean_sqrt_len_tokens": ("mean_sqrt", "mean_sqrt_len_tokens"),
    "weightedmean": ("weighted_mean", "weightedmean_tokens"),
    "lasttoken": ("last", "lasttoken"),
}
_ACTIVATIONS = {"Identity": None, "Tanh": "tanh", "ReLU": "relu", "GELU": "gelu", "SiLU": "silu"}
# With any other value that is not empty, a setting is left to the library.
_USUAL = {
    "transformer_task": "feature-extraction",
    "modality_config": {"text": {"method": "forward", "method_output_name": "last_hidden_state"}},
    "module_input_name": "sentence_embedding",
    "module_output_name": "sentence_embedding",
}


class EmbedderSettings(NamedTuple):
    max_length: int | None
    pooling: Sequence[str]  # as the library names the modes
    prompts: Mapping[str, str]
    default_prompt: str | None
    kept_width: int | None  # the library's `truncate_dim`
    lower_case: bool = False  # whether texts are lowered before the tokenizer's own steps


def saved_length(first: Mapping[str, Any]) -> int | None:
    """The one in `processing_kwargs`. Its other settings must be ones that change nothing."""
    saved = first.get("processing_kwargs") or {}
    groups = [saved.get(name) or {} for name in ("common", "text")]
    odd = [
        f"{name}={value!r}"
        for group in groups
        for name, value in group.items()
        if name != "max_length" and value not in _HARMLESS.get(name, ())
    ]
    odd += [name for name in _TASK_SETTINGS if first.get(name) is not None]
    odd += ["chat_template"] if saved.get("chat_template") else []
    lengths = {group["max_length"] for group in groups if group.get("max_length")}
    if odd or len(lengths) > 1:
        raise ImkernError(
            f"This embedder is saved with {', '.join(odd) or 'two values of max_length'}, which "
            "imkern cannot follow. Remove that from its sentence_bert_config.json."
        )
    return next(iter(lengths), None)


def checked_modules(folder: Folder) -> list[dict[str, Any]]:
    """Lists the folder's modules. Refuses any that would load unknown code or a pickle."""
    kind = (folder.json("config_sentence_transformers.json") or {}).get("model_type")
    if kind not in (None, "SentenceTransformer"):
        raise ImkernError(
            f"{folder} is a {kind} whose head is made of sentence-transformers' modules. imkern "
            "runs a SentenceTransformer, or a model whose head is one of transformers'."
        )
    modules: list[dict[str, Any]] = folder.json(MODULES) or []
    for place, module in enumerate(modules):
        package, kind = module["type"].partition(".")[0], module["type"].rpartition(".")[2]
        allowed = (("Transformer",), ("Pooling",), _AFTER_ENCODER)[min(place, 2)]
        if package != "sentence_transformers" or kind not in allowed:
            raise ImkernError(
                f"Module {place} of {folder} is {module['type']}. imkern runs a Transformer of "
                f"sentence-transformers, then its {', '.join(_AFTER_ENCODER)}."
            )
        own = folder.inside(module["path"])
        for name in _ENCODER_FILES if place == 0 else (CONFIG,):
            own.file(name)  # the library would take its defaults for one that was not fetched
        if kind in ("Pooling", *_WITH_WEIGHTS) and not own.file(CONFIG):
            raise FileNotFoundError(f"{folder} lacks {module['path']}/{CONFIG}, for its {kind}.")
        if kind in _WITH_WEIGHTS:
            weight_files(own)
    return modules


def _check_usual(config: Mapping[str, Any], read: Container[str], usual: Mapping[str, Any]) -> None:
    for key, value in config.items():
        if value and key not in read and value != usual.get(key):
            raise UnfusableError(f"it has the setting {key}")


def _step(module: Folder, class_name: str) -> Step:
    kind, config = class_name.rpartition(".")[2], module.json(CONFIG) or {}
    read = "in_features", "out_features", "bias", "activation_function", "dimension"
    _check_usual(config, read, _USUAL)
    if kind == "Normalize":
        return Normalize()
    path, weights = "norm" if kind == "LayerNorm" else "linear", read_weights(module)
    needed = {f"{path}.weight", *[f"{path}.bias"] * bool(config.get("bias", True))}
    refuse_missing(module, needed - weights.keys(), ())
    refuse_unread(module, weights.keys() - needed, "", None)
    weight, bias = weights[f"{path}.weight"], weights.get(f"{path}.bias")
    if kind == "LayerNorm":
        return Norm(weight, bias, 1e-5)
    activation = config.get("activation_function", "torch.nn.Tanh")
    library, activation = activation.partition(".")[0], activation.rpartition(".")[2]
    if library != "torch" or activation not in _ACTIVATIONS:
        raise UnfusableError(f"its activation {activation} is not one that the kernels have")
    return Dense(weight, bias, _ACTIVATIONS[activation])


def read_sentence_folder(folder: Folder) -> tuple[EmbedderSettings, HeadSpec]:
    """Reads the settings and the head. Raises `UnfusableError` if only the library can."""
    if not (modules := checked_modules(folder)):
        return EmbedderSettings(None, ["mean"], _NO_PROMPTS, None, None), HeadSpec(("mean",))
    first = folder.json("sentence_bert_config.json")
    if first is None or modules[0]["path"] or len(modules) < 2:
        raise UnfusableError("its files are not where they usually are")
    read = "max_seq_length", "do_lower_case", "processing_kwargs", "unpad_inputs", *_TASK_SETTINGS
    _check_usual(first, read, _USUAL | {"module_output_name": "token_embeddings"})
    pooling = folder.inside(modules[1]["path"]).json(CONFIG) or {}
    flagged = [mode for mode, (_, flag) in _POOLINGS.items() if pooling.get(f"pooling_mode_{flag}")]
    modes = pooling.get("pooling_mode") or flagged or "mean"
    modes = [modes] if isinstance(modes, str) else modes
    if not pooling or not _POOLINGS.keys() >= set(modes):
        raise UnfusableError("its pooling is not one that the kernels have")
    whole = folder.json("config_sentence_transformers.json") or {}
    prompts = _NO_PROMPTS | {k: v or "" for k, v in (whole.get("prompts") or {}).items()}
    length = saved_length(first) or first.get("max_seq_length")
    settings = EmbedderSettings(
        length,
        modes,
        prompts,
        whole.get("default_prompt_name"),
        whole.get("truncate_dim"),
        bool(first.get("do_lower_case")),
    )
    steps = tuple(_step(folder.inside(module["path"]), module["type"]) for module in modules[2:])
    own = tuple(_POOLINGS[mode][0] for mode in modes)
    return settings, HeadSpec(own, steps, not pooling.get("include_prompt", True))
