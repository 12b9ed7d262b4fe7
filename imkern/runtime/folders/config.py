"""A saved model's config.json, read as transformers' classes would read it."""

import copy
from collections.abc import Mapping
from types import SimpleNamespace
from typing import Any

from imkern.errors import ImkernError
from imkern.runtime.folders import record
from imkern.runtime.folders.defaults import ALIASES, DEFAULTS, ROPE_THETA
from imkern.runtime.folders.families import IM_PREFIX, LOCAL, SERVED
from imkern.runtime.folders.folder import CONFIG, Folder
from imkern.runtime.solvers.config import IMConfig
from imkern.runtime.storage.files import reading

Fields = dict[str, Any]
_GLOBAL = "full_attention"
# transformers took these families over from their authors' code, which their folders still name.
_ADOPTED = ("nomic_bert", "gte", "jina_embeddings_v3")
# That code has these options, and transformers' classes take the given values for granted.
_TAKEN_FOR_GRANTED = {
    **dict.fromkeys(("prenorm", "causal", "use_rms_norm", "rotary_emb_interleaved"), False),
    **{"rotary_emb_fraction": 1, "logn_attention_scale": False, "layer_norm_type": "layer_norm"},
}


class Config(SimpleNamespace):
    """The attributes that transformers' config would have, as far as they decide an answer.

    Only a family of `DEFAULTS` gets its defaults. `dtype` is a name, or None.
    """

    def to_dict(self) -> Fields:
        return copy.deepcopy(vars(self))


def config_fields(folder: Folder) -> Fields:
    if not folder.file(CONFIG):
        raise FileNotFoundError(f"{folder} has no {CONFIG}: it is not a saved model.")
    with reading(folder, "a model"):
        return {**folder.json(CONFIG)}


def read_config(folder: Folder) -> tuple[Config, IMConfig | None]:
    """The config as a live model has it, with any IM settings in it, and those settings."""
    fields, settings = stock_fields(config_fields(folder), folder)
    with reading(folder, "a model"):
        fields = completed(fields)
        fields |= _labels(fields)
    fields["dtype"] = fields.get("dtype") or fields.pop("torch_dtype", None)
    if settings:
        fields[record.KEY] = record.entry(settings)
        fields["model_type"] = IM_PREFIX + fields["model_type"]
    return Config(**{"architectures": None, "problem_type": None} | fields), settings


def stock_fields(saved: Mapping[str, Any], subject: object) -> tuple[Fields, IMConfig | None]:
    """`record.split`. It refuses a model whose settings transformers' class would ignore."""
    fields, settings = record.split(saved, subject)
    family = SERVED.get(name := fields["model_type"])
    if fields.get("auto_map") and name not in _ADOPTED:
        raise ImkernError(
            f"{subject} needs its author's own code, which `auto_map` names in its {CONFIG}, and "
            f"imkern runs none. If transformers' {name!r} computes the same, delete that entry."
        )
    assumed: Mapping[str, object] = _TAKEN_FOR_GRANTED if name in _ADOPTED else {}
    if family and family.positions == "table":
        assumed = {"position_embedding_type": "absolute"}
    for key, value in assumed.items():
        if fields.get(key) not in (None, value):
            raise ImkernError(
                f"{subject} has {key}={fields[key]!r}, and both imkern and transformers compute "
                f"only {value!r} for this family. Choose another model."
            )
    return fields, settings


def completed(stock: Mapping[str, Any]) -> Fields:
    """With the family's defaults, and with the settings of earlier versions in today's form."""
    name, fields = stock["model_type"], copy.deepcopy(dict(stock))
    aliases = ALIASES.get(name, {})
    fields |= {key: fields[alias] for alias, key in aliases.items() if alias in fields}
    for key, default in DEFAULTS.get(name, {}).items():
        if default is not None:
            _check_type(key, fields.setdefault(key, default), default)
    fields |= {alias: fields[key] for alias, key in aliases.items()}
    if name.startswith("deberta"):
        terms = fields.setdefault("pos_att_type", None)
        if isinstance(terms, str):
            fields["pos_att_type"] = [term.strip() for term in terms.lower().split("|")]
    elif name == "modernbert":
        _complete_modernbert(fields)
    elif name in ROPE_THETA:
        given = fields.pop("rope_scaling", None) or fields.get("rope_parameters")
        theta = fields.pop("rope_theta", ROPE_THETA[name])
        fields["rope_parameters"] = _rotation(given or {}, theta, fields)
    return fields


def _check_type(key: str, value: object, default: object) -> None:
    kinds = (int, float) if isinstance(default, float) else (type(default),)
    if type(value) not in kinds and (key, value) != ("pad_token_id", None):
        raise TypeError(f"its {key} is {value!r}, and must be a value such as {default!r}")


def _rotation(given: Mapping[str, Any], theta: float, fields: Mapping[str, Any]) -> Fields:
    rotation = {"rope_theta": theta, **given}
    kind = rotation.setdefault("rope_type", rotation.pop("type", "default"))
    if kind in ("llama3", "yarn", "longrope"):
        rotation.setdefault("original_max_position_embeddings", fields["max_position_embeddings"])
    if fields.get("partial_rotary_factor") is not None:
        rotation.setdefault("partial_rotary_factor", fields["partial_rotary_factor"])
    return rotation


def _complete_modernbert(fields: Fields) -> None:
    depth, every = fields["num_hidden_layers"], fields.get("global_attn_every_n_layers", 3)
    if fields.get("layer_types") is None:
        fields["layer_types"] = [LOCAL if number % every else _GLOBAL for number in range(depth)]
    if len(fields["layer_types"]) != depth or {*fields["layer_types"]} - {LOCAL, _GLOBAL}:
        raise ValueError(f"its layer_types must have {LOCAL} or {_GLOBAL} for each layer")
    if "sliding_window" in fields:
        fields["local_attention"] = 2 * fields["sliding_window"]
    fields["sliding_window"] = fields["local_attention"] // 2
    given, scaling = fields.get("rope_parameters") or {}, fields.pop("rope_scaling", None) or {}
    thetas = {
        _GLOBAL: fields.pop("global_rope_theta", 160_000.0),
        LOCAL: fields.pop("local_rope_theta", 10_000.0),
    }
    fields["rope_parameters"] = {
        kind: _rotation((given.get(kind) or {"rope_type": "default"}) | scaling, theta, fields)
        for kind, theta in thetas.items()
    }


def _labels(fields: Mapping[str, Any]) -> Fields:
    if (names := fields.get("id2label")) is None:
        names = {}
    count = fields.get("num_labels", len(names) or 2)
    if len(names) != count:
        names = {number: f"LABEL_{number}" for number in range(count)}
    if count == 1 and fields.get("problem_type") == "single_label_classification":
        raise ValueError("it has one label, and its problem_type needs two or more")
    return {"id2label": {int(number): name for number, name in names.items()}, "num_labels": count}
