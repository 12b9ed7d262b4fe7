"""A saved model's config and weights, read with neither torch nor transformers."""

from collections.abc import Iterator, Mapping
from dataclasses import dataclass, replace
from typing import Any, Self

from imkern.runtime.arrays import DType, HostArray, as_dtype, cast
from imkern.runtime.backends import Device
from imkern.runtime.caching import cached_property
from imkern.runtime.contract import Norm
from imkern.runtime.engine.spec import ModelSpec
from imkern.runtime.folders.config import Config, read_config
from imkern.runtime.folders.families import (
    IM_PREFIX,
    Family,
    UnfusableError,
    served_family,
    setting,
)
from imkern.runtime.folders.folder import ADAPTER_CONFIG, Folder, Source
from imkern.runtime.folders.specs import encoder_spec, head_spec
from imkern.runtime.folders.weights import (
    read_weights,
    refuse_missing,
    refuse_unread,
    refuse_untrained,
    renamed,
)
from imkern.runtime.solvers.config import IMConfig
from imkern.runtime.storage.files import reading

# By the end of a module's path: the config's key that gives it a bias, or None if it has none.
_OPTIONAL_BIASES: dict[str, dict[str, str | None]] = {
    "Deberta": dict.fromkeys(("embed_proj", "in_proj", "pos_proj")),
    "DebertaV2": {"embed_proj": None},
    "NomicBert": {"_proj": None},
    "Gte": {"up_proj": None, "gate_proj": None},
    "ModernBert": {"norm": "norm_bias", "head.dense": "classifier_bias"}
    | dict.fromkeys(("attn.Wqkv", "attn.Wo"), "attention_bias")
    | dict.fromkeys(("mlp.Wi", "mlp.Wo"), "mlp_bias"),
}


@dataclass(frozen=True)
class Checkpoint:
    """A saved model, with the attributes by which imkern's commands describe a live one.

    It is also the `specs.Parts` of that model. Its arrays are mapped from their files.
    """

    name_or_path: str
    config: Config  # with any IM settings, as in a live model
    settings: IMConfig | None
    kind: str  # what ends the name of its class: see `specs.head_spec`
    dtype: DType
    device: Device  # where it is to run
    weights: Mapping[str, HostArray]  # by their paths without the base model's name

    @cached_property
    def family(self) -> Family:
        return served_family(self.config)

    @property
    def depth(self) -> int:
        return int(self.config.num_hidden_layers)

    @cached_property
    def _read(self) -> set[str]:
        return set()

    @cached_property
    def spec(self) -> ModelSpec:
        """A base model's has no pooler. Raises `UnfusableError`."""
        spec = encoder_spec(self)
        if self.kind == "Model":
            return spec
        head = head_spec(self, self.kind)
        if len(head.steps[-1][0]) != self.config.num_labels:  # type: ignore[misc]
            raise UnfusableError("its head does not have an output for each label")
        return spec.with_head(head)

    def without_weights(self) -> Self:
        return replace(self, weights={})

    @property
    def paths_read(self) -> list[str]:
        _ = self.spec
        return sorted(self._read)

    def _name(self, path: str) -> str:
        """The name that a weight has in transformers' model."""
        family = self.family
        steps = (step for step in family.classifier + family.tagger if step is not family.pooler)
        on_top = path.startswith(tuple(f"{step.path}." for step in steps))
        return path if on_top or self.kind == "Model" else f"{family.base}.{path}"

    def named_parameters(self) -> Iterator[tuple[str, HostArray]]:
        """The weights that its spec reads."""
        for path in self.paths_read:
            yield self._name(path), cast(self.weights[path], self.dtype)

    def _array(self, path: str) -> HostArray:
        if path not in self.weights:
            if self.kind != "Model" and self._name(path) == path:
                refuse_untrained(self.name_or_path, [path])
            refuse_missing(self.name_or_path, [self._name(path)], self.weights)
        if (found := self.weights[path]).itemsize < 2:
            raise UnfusableError(f"its {path} is quantized")
        self._read.add(path)
        return cast(found, self.dtype)

    def tensor(self, path: str) -> HostArray | None:
        """The rotary frequencies are a buffer, which transformers never reads from a file."""
        return None if path.endswith("inv_freq") else self._array(path)

    def table(self, path: str) -> HostArray:
        return self._array(f"{path}.weight")

    def words(self) -> HostArray:
        return self.table(self.family.words)

    def linear(self, path: str) -> tuple[HostArray, HostArray | None]:
        rules = _OPTIONAL_BIASES.get(self.family.name, {})
        keys = [key for ending, key in rules.items() if path.endswith(ending)]
        biased = all(key and getattr(self.config, key) for key in keys)
        return self.table(path), self.tensor(f"{path}.bias") if biased else None

    def norm(self, path: str) -> Norm:
        return Norm(*self.linear(path), setting(self.config, self.family.eps))

    def activation(self, path: str | None, configured: Any) -> Any:
        return configured

    def layer(self, path: str, number: int) -> tuple[IMConfig | None, str | None, bool]:
        settings, family = self.settings, self.family
        connected = settings is not None and number in settings.numbers(self.depth)
        kind = self.config.layer_types[number] if family.paths.attention_type else None
        return settings if connected else None, kind, number < family.first_normed


def read_checkpoint(source: Source, kind: str, device: Device) -> Checkpoint:
    """Raises `UnfusableError` for a folder that transformers has to load."""
    if (folder := Folder.open(source)).file(ADAPTER_CONFIG):
        raise UnfusableError("it is an adapter")
    config, settings = read_config(folder)
    family = served_family(config)
    for key in "quantization_config", "per_layer_config":
        if vars(config).get(key):
            raise UnfusableError(f"it has a {key}")
    _ = folder.path  # so that the cache then serves every command offline
    saved = dict(renamed(read_weights(folder), config.model_type.removeprefix(IM_PREFIX)))
    names = {name.removeprefix(f"{family.base}."): name for name in saved}
    floats = (array.dtype for array in saved.values() if array.itemsize > 1)
    with reading(folder, "a model"):
        dtype = as_dtype(config.dtype or next(floats, DType.FLOAT32))
    weights = {path: saved[name] for path, name in names.items()}
    checkpoint = Checkpoint(folder.name, config, settings, kind, dtype, device, weights)
    read = checkpoint.paths_read
    encoder = {path.partition(".")[0] for path in read} if kind == "Model" else None
    refuse_unread(folder, saved.keys() - {names[path] for path in read}, family.base, encoder)
    return checkpoint
