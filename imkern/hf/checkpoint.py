"""A saved model's config and weights, read without building any of transformers' modules."""

import re
from collections.abc import Iterable, Iterator, Mapping
from contextlib import suppress
from dataclasses import dataclass, replace
from functools import cached_property
from typing import Any, Self

import torch
from safetensors import SafetensorError
from safetensors.torch import load_file
from torch import Tensor

from imkern.engine.spec import ModelSpec
from imkern.errors import ImkernError
from imkern.folders.folder import ADAPTER_CONFIG, Folder, Source
from imkern.hf import record
from imkern.hf.families import Family, UnfusableError, served_family, setting
from imkern.hf.folders import read_config
from imkern.hf.specs import encoder_spec, head_spec
from imkern.kernels.contract import Norm
from imkern.solvers import solver_for
from imkern.solvers.config import IMConfig
from imkern.solvers.solver import Solver

# DeBERTa's Linears that have no bias. The families with rotary positions lack many more.
_UNBIASED = ("embed_proj", "in_proj", "pos_proj")


@dataclass(frozen=True)
class Checkpoint:
    """A saved model, with the attributes by which imkern's commands describe a live one.

    It is also the `specs.Parts` of that model. Its tensors are mapped from their files.
    """

    name_or_path: str
    config: Any  # with any IM settings, as in a live model
    settings: IMConfig | None
    kind: str  # what ends the name of its class: see `specs.head_spec`
    dtype: torch.dtype
    device: torch.device  # where it is to run
    weights: Mapping[str, Tensor]  # by their paths without the base model's name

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

    def named_parameters(self) -> Iterator[tuple[str, Tensor]]:
        """The weights that its spec reads, by the names that they have in transformers' model."""
        steps = self.family.classifier + self.family.tagger if self.spec.head else ()
        on_top = tuple(one.path + "." for one in steps if one is not self.family.pooler)
        for path in sorted(self._read):
            name = path if path.startswith(on_top) or not steps else f"{self.family.base}.{path}"
            yield name, self.weights[path].to(self.dtype)

    def tensor(self, path: str) -> Tensor | None:
        if (found := self.weights.get(path)) is None or path.endswith("inv_freq"):
            return None
        if not found.is_floating_point() or found.itemsize < 2:
            raise UnfusableError(f"its {path} is quantized")
        self._read.add(path)
        return found.to(self.dtype)

    def table(self, path: str) -> Tensor:
        if (weight := self.tensor(f"{path}.weight")) is None:
            raise UnfusableError(f"it has no weight for {path}")
        return weight

    def words(self) -> Tensor:
        return self.table(self.family.words)

    def linear(self, path: str) -> tuple[Tensor, Tensor | None]:
        rotary = self.family.positions == "rotary" and not path.startswith("classifier")
        if (bias := self.tensor(f"{path}.bias")) is None and not (
            rotary or path.endswith(_UNBIASED)
        ):
            raise UnfusableError(f"it has no bias for {path}")
        return self.table(path), bias

    def norm(self, path: str) -> Norm:
        return Norm(*self.linear(path), setting(self.config, self.family.eps), None)

    def activation(self, path: str | None, configured: Any) -> Any:
        return configured

    def layer(self, path: str, number: int) -> tuple[Solver, str | None, bool]:
        settings, family = self.settings, self.family
        connected = settings is not None and number in settings.numbers(self.depth)
        kind = self.config.layer_types[number] if family.paths.attention_type else None
        return solver_for(settings if connected else None), kind, number < family.first_normed


def read_weights(folder: Folder, module: str = "") -> dict[str, Tensor]:
    """By their names in the files, which may be several. Empty if there are none."""
    files = folder.weight_files(module)
    try:
        return {key: t for file in files for key, t in load_file(file).items()}
    except SafetensorError as error:
        raise ImkernError(f"The weights of {folder} are damaged: {error}") from error


def _renamed(weights: Mapping[str, Tensor], model_type: str) -> Iterator[tuple[str, Tensor]]:
    """Files keep the names of a model's first release. transformers has the table of today's."""
    from transformers.conversion_mapping import get_checkpoint_conversion_mapping as rules_for

    rules: list[Any] = [*(rules_for("legacy") or ()), *(rules_for(model_type) or ())]
    for key, tensor in weights.items():
        names = [key]
        for rule in rules:
            if re.search(source := rule.source_patterns[0], key):
                names = [re.sub(source, to, one) for one in names for to in rule.target_patterns]
        yield from zip(names, tensor.chunk(len(names)) if len(names) > 1 else [tensor], strict=True)


def read_checkpoint(source: Source, kind: str, device: torch.device) -> Checkpoint:
    """Raises `UnfusableError` for a folder that transformers has to load."""
    if (folder := Folder.open(source)).file(ADAPTER_CONFIG):
        raise UnfusableError("it is an adapter")
    config, settings = read_config(folder)
    family = served_family(config)
    if getattr(config, "quantization_config", None):
        raise UnfusableError("it is quantized")
    saved = read_weights(folder)
    floats = (one.dtype for one in saved.values() if one.is_floating_point())
    dtype: Any = config.dtype or next(floats, torch.float32)
    own = record.im_config(config, settings) if settings else config

    def checked(found: Iterable[tuple[str, Tensor]]) -> Checkpoint:
        weights = {key.removeprefix(f"{family.base}."): tensor for key, tensor in found}
        checkpoint = Checkpoint(folder.name, own, settings, kind, dtype, device, weights)
        _ = checkpoint.spec
        return checkpoint

    with suppress(UnfusableError):  # the table of names takes a second and 100 MiB to import
        return checked(saved.items())
    return checked(_renamed(saved, config.model_type))
