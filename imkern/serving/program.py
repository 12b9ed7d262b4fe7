"""An encoder as a list of connections on packed tokens."""

from dataclasses import dataclass, replace
from typing import Self

from torch import Tensor
from transformers import PreTrainedModel

from imkern.connection.op import connection
from imkern.connection.plan import Plan
from imkern.connection.weights import check_weights
from imkern.models.families import FAMILIES, encoder_layers, family_name
from imkern.models.layer import IMLayer
from imkern.models.parts import UnfusableError, check_unhooked, read_parts
from imkern.solvers.config import STOCK


@dataclass(frozen=True)
class Program:
    layers: list[tuple[list[Tensor], Plan]]

    @classmethod
    def read(cls, model: PreTrainedModel, x: Tensor) -> Self:
        """The model as it is now, for inputs like `x`. It copies no weight."""
        stack, family = encoder_layers(model), FAMILIES[family_name(model)]
        first = next((layer.im_setup for layer in stack if isinstance(layer, IMLayer)), None)
        if first is None:
            raise ValueError("This model has no IM connections. Call imkern.apply first.")
        layers = []
        for number, layer in enumerate(stack):
            check_unhooked(f"layer {number}", layer)
            if not family.has_class_of(layer):
                raise UnfusableError(
                    f"its layer {number} is not transformers' {family.layer_class}"
                )
            setup = layer.im_setup if isinstance(layer, IMLayer) else replace(first, config=STOCK)
            parts = read_parts(layer, setup.paths)
            check_weights(x, parts.weights)
            layers.append(([weight.detach() for weight in parts.weights], setup.plan(parts, x)))
        return cls(layers)

    def __call__(self, x: Tensor, offsets: Tensor, max_length: int) -> Tensor:
        for weights, plan in self.layers:
            x = connection(x, weights, offsets, None, max_length, *plan)[0]
        return x

    def reads_the_same_memory(self, other: "Program") -> bool:
        """If so, a graph of one computes the other, whatever the weights hold by now."""

        def addresses(program: Program) -> list[object]:
            return [([w.data_ptr() for w in weights], plan) for weights, plan in program.layers]

        return addresses(self) == addresses(other)
