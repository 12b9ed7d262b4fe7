"""A saved model's weights, mapped from their files, and which of them may go unread."""

import json
import math
import mmap
import re
from collections.abc import Collection, Iterable, Iterator, Mapping
from pathlib import Path
from typing import NoReturn

import numpy
from safetensors import SafetensorError, safe_open

from imkern.errors import ImkernError
from imkern.runtime.arrays import DType, HostArray
from imkern.runtime.display import some
from imkern.runtime.folders.folder import WEIGHTS, Folder

COMPILED = "_orig_mod"  # the child of what torch.compile(module) returns
_FLOATS = {"F64": DType.FLOAT64, "F32": DType.FLOAT32, "F16": DType.FLOAT16, "BF16": DType.BFLOAT16}
_QKV = "self_attn.q_proj self_attn.k_proj self_attn.v_proj"
_FLASH_ATTENTION = {
    "encoder.layers": "layers",
    "emb_ln": "embeddings.LayerNorm",
    "norm1": "post_attention_layernorm",
    "norm2": "post_mlp_layernorm",
}
# Files keep the names of a model's first release. Several new names share the old weight's rows.
_FIRST_NAMES = {"LayerNorm.gamma": "LayerNorm.weight", "LayerNorm.beta": "LayerNorm.bias"}
_FAMILIES_FIRST_NAMES = {
    "nomic_bert": _FLASH_ATTENTION
    | {"attn.out_proj": "self_attn.o_proj", "attn.Wqkv": _QKV}
    | {"fc11": "up_proj", "fc12": "gate_proj", "fc2": "down_proj"},
    "jina_embeddings_v3": _FLASH_ATTENTION
    | {"mixer.out_proj": "self_attn.o_proj", "mixer.Wqkv": _QKV},
    "gte": {"new": "gte", "encoder.layer": "layers"}
    | {"attn_ln": "post_attention_layernorm", "mlp_ln": "post_mlp_layernorm"}
    | {"attention.o_proj": "self_attn.o_proj", "attention.qkv_proj": _QKV}
    | {"up_gate_proj": "up_proj gate_proj"},
}
# Buffers that earlier versions saved, a pooler that no head reads, and the tables that DeBERTa
# keeps from pretraining.
_LEFTOVER = re.compile(
    r"(^|\.)(position_ids|token_type_ids|(\w+_)?inv_freq|masked_bias|_weight)$|^pooler\."
)
_DEBERTA_LEFTOVER = "embeddings.position_embeddings.weight"
_PRETRAINING_HEAD = re.compile(
    r"(cls|lm_head|decoder|(\w+_)?predictions|sop_classifier|generator_lm_head|vocab_\w+)\."
)


def saved_name(name: str) -> str:
    """That which a weight or a module has without `torch.compile`."""
    return ".".join(part for part in name.split(".") if part != COMPILED)


def weight_files(folder: Folder) -> list[Path]:
    """Refuses a folder that has none. transformers would fetch a stranger's conversion for it."""
    if files := folder.weight_files():
        return files
    raise FileNotFoundError(
        f"{folder} has no {WEIGHTS}. imkern never loads a pickle such as pytorch_model.bin, which "
        "can run code. If you trust that file, load the model and its tokenizer with transformers, "
        "and write both to a new folder with save_pretrained."
    )


def read_weights(folder: Folder) -> dict[str, HostArray]:
    """By their names in the files. One that is not of 16-, 32- or 64-bit floats comes as bytes."""
    try:
        return {name: array for file in weight_files(folder) for name, array in _mapped(file)}
    except SafetensorError as error:
        raise ImkernError(f"The weights of {folder} are damaged: {error}") from error


def _mapped(file: Path) -> Iterator[tuple[str, HostArray]]:
    with file.open("rb") as opened, safe_open(file, "numpy"):  # which checks the header
        memory = mmap.mmap(opened.fileno(), 0, access=mmap.ACCESS_READ)
    data = 8 + int.from_bytes(memory[:8], "little")
    header = json.loads(memory[8:data])
    header.pop("__metadata__", None)
    for name, entry in header.items():
        start, end = entry["data_offsets"]
        dtype = _FLOATS.get(entry["dtype"])
        shape = entry["shape"] if dtype else [end - start]
        flat = numpy.frombuffer(
            memory, (dtype or DType.INT8).in_numpy, math.prod(shape), data + start
        )
        yield name, flat.reshape(shape)


def renamed(weights: Mapping[str, HostArray], model_type: str) -> Iterator[tuple[str, HostArray]]:
    """By the names that they have in transformers' model."""
    rules = _FIRST_NAMES | _FAMILIES_FIRST_NAMES.get(model_type, {})
    for name, array in weights.items():
        names = [f".{name}."]
        for old, new in rules.items():
            if f".{old}." in names[0]:
                names = [n.replace(f".{old}.", f".{part}.") for n in names for part in new.split()]
        parts = numpy.array_split(array, len(names)) if len(names) > 1 else [array]
        yield from zip((name.strip(".") for name in names), parts, strict=True)


def refuse_missing(folder: object, missing: Collection[str], unread: Iterable[str]) -> None:
    """transformers would draw the `missing` weights at random."""
    if not missing:
        return
    if any(COMPILED in name for name in unread):
        advice = "It was saved from inside torch.compile. Save the model that you compiled."
    else:
        advice = "Its files are incomplete, or belong to another architecture than its config's."
    raise ImkernError(f"{folder} has no weights for {some(sorted(missing), 3)}. {advice}")


def refuse_untrained(folder: object, missing: Collection[str]) -> NoReturn:
    """For a model that lacks a classification head, or the `missing` weights of one."""
    lacking = f"weights for {some(sorted(missing), 3)}" if missing else "classification head"
    raise ImkernError(
        f"{folder} is not a trained classifier: it has no {lacking}. Run `imkern train` first."
    )


def refuse_unread(
    folder: object, unread: Iterable[str], base: str, encoder: Collection[str] | None
) -> None:
    """Refuses a model that would answer without some of its weights.

    Args:
        folder: For the message.
        unread: The names in the files that nothing reads.
        base: The base model's attribute under a head.
        encoder: The base model's children, if any head may be left behind. With None, only the
            head of pretraining may.
    """

    def matters(name: str) -> bool:
        path = name.removeprefix(f"{base}.")
        if _LEFTOVER.search(path) or (base == "deberta" and path == _DEBERTA_LEFTOVER):
            return False
        if encoder is None:
            return not _PRETRAINING_HEAD.match(name)
        return path != name or path.partition(".")[0] in encoder

    if found := sorted(filter(matters, unread)):
        raise ImkernError(
            f"{folder} has weights that its config's architecture does not use, so its answers "
            f"would be another model's: {some(found, 3)}. If they are only left over, load the "
            "model with transformers and save it again."
        )
