"""How a tokenizer that corrects spelling is saved, so that nothing loads it without doing so."""

from collections.abc import Mapping
from typing import Any

CONFIG, STANDALONE = "tokenizer_config.json", "tokenizer.json"
KEY = "imkern_spelling"  # in tokenizer_config.json, so that no copy of the tokenizer lacks it
# transformers passes over unknown keys and classes, but it refuses a side, and shows its value.
SIDE = "padding_side"
REFUSAL = (  # it starts with a comma in every release
    ", and that setting is not the problem. This tokenizer corrects spelling, so it needs imkern. "
    "Add `import imkern.auto`, and load it with AutoTokenizer."
)


def padding_side(config: Mapping[str, Any]) -> str:
    return str(config.get(SIDE, "right")).partition(",")[0]


def guarded(fields: dict[str, Any]) -> dict[str, Any]:
    """Makes a tokenizer.json fail to load alone.

    The tokenizers library refuses an unknown version, and its ports refuse an unknown normalizer.
    """
    refusal = fields["version"] + REFUSAL
    stock = {name: fields[name] for name in ("version", "normalizer")}
    return fields | {"version": refusal, "normalizer": {"type": refusal, KEY: stock}}


def unguarded(fields: dict[str, Any]) -> dict[str, Any]:
    stock: dict[str, Any] = (fields.get("normalizer") or {}).get(KEY, {})
    return fields | stock
