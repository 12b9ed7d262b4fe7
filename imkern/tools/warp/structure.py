"""A classifier's Linears, blocks and head, found by tracing one forward pass."""

import difflib
from collections import Counter
from collections.abc import Callable, Iterable
from contextlib import ExitStack
from dataclasses import dataclass
from functools import partial
from typing import NamedTuple

import torch
from torch import Tensor, nn
from transformers.pytorch_utils import Conv1D

from imkern.errors import ImkernError
from imkern.on_transformers.copies import shared_copy
from imkern.on_transformers.layer import FusedLayer
from imkern.on_transformers.live import LiveClassifier
from imkern.on_transformers.patch import remove
from imkern.runtime.text.tokenizer import Tokens
from imkern.tools.warp.options import AUTO

_ROWS = 5  # the traced batch's size, which no other dimension is likely to have

# Each with its Lipschitz constant. GELU's slope peaks at 1.129.
_ACTIVATIONS = {nn.Tanh(): 1.0, nn.ReLU(): 1.0, nn.GELU(): 1.13, nn.Identity(): 1.0}


def matrix(module: nn.Module) -> Tensor:
    """A view of the weight as [out, in]. GPT-2's Conv1D holds it the other way round."""
    weight = torch.as_tensor(module.weight)
    return weight.T if isinstance(module, Conv1D) else weight


def substituted(modules: Iterable[nn.Module], function: Callable[..., object]) -> ExitStack:
    """They call `function` until the result is left. A hook could not skip their work."""
    undo = ExitStack()
    for module in modules:
        if "forward" in vars(module):  # a device_map's
            undo.callback(setattr, module, "forward", module.forward)
        undo.callback(delattr, module, "forward")
        module.forward = function
    return undo


class HeadLayers(NamedTuple):
    """logits = last(activation(first(v))), or just last(v)."""

    first: str | None
    activation: nn.Module
    lipschitz: float
    last: str
    direct: bool = True  # False for a decoder, which runs it on all tokens and then picks one

    @property
    def entry(self) -> str:
        return self.first or self.last


@dataclass(frozen=True)
class Structure:
    calls: list[str]  # the Linears and the blocks, in the order in which their calls ended
    blocks: list[str]  # empty unless each block returns nothing but the hidden states
    tuple_length: int  # of what a block returns, or 0 for a bare tensor
    linears: list[str]  # in order of first use
    shared_input: set[str]  # Linears with an input that all rows of a batch share
    head: HeadLayers | None
    default: str | None  # the Linear before the classifier, or a tagger's classifier

    def choose(self, model: nn.Module, layer: str | None) -> str:
        """The Linear to edit. `AUTO` takes the default, or else the last that can be edited."""
        if layer == AUTO:
            editable = self.editable(model)
            layer = editable[-1] if editable and self.default not in editable else None
        if (layer := self.default if layer is None else layer) is None:
            raise ImkernError(f"This {type(model).__name__} has no plain Linear to repair.")
        layer = layer.removesuffix(".weight")
        if layer not in self.linears:
            near = difflib.get_close_matches(layer, self.linears, 4, 0)
            raise ImkernError(
                f"layer={layer!r} is not a floating-point Linear that this model calls. "
                f"The nearest are {', '.join(near)}."
            )
        if layer not in self.editable(model):
            raise ImkernError(f"The weight of {layer} is shared or computed. Choose another layer.")
        return layer

    def editable(self, model: nn.Module) -> list[str]:
        """The Linears whose weight is a parameter that no other module has."""
        weights = dict(model.named_parameters(remove_duplicate=False))
        uses = Counter(map(id, weights.values()))
        return [name for name in self.linears if uses[id(weights.get(f"{name}.weight"))] == 1]

    def below(self, layer: str) -> list[str]:
        """The blocks that finish before `layer` is first used."""
        before = self.calls[: self.calls.index(layer)]
        return [name for name in before if name in self.blocks]


def trace(classifier: LiveClassifier, sample: Tokens) -> Structure:
    model = shared_copy(classifier.model)
    if any(isinstance(module, FusedLayer) for module in model.modules()):
        remove(model)  # a fused layer calls none of its Linears
    runner, calls, inputs, outputs, shared_input = classifier.on(model), [], {}, {}, set[str]()
    count = _ROWS + (len(sample.ids) == _ROWS)

    def called(name: str, _: nn.Module, args: tuple[Tensor, ...], output: Tensor) -> None:
        calls.append(name)
        inputs[name], outputs[name] = args, output
        by_row = name in blocks or len(output) == count
        if not by_row and output.shape[:-1] != (count * len(sample.ids),):
            shared_input.add(name)

    depth = getattr(model.config, "num_hidden_layers", None)
    stacks = [(n, m) for n, m in model.named_modules() if isinstance(m, nn.ModuleList)]
    blocks = next(([f"{n}.{i}" for i in range(len(m))] for n, m in stacks if len(m) == depth), [])
    with ExitStack() as hooks, torch.no_grad():
        for name, module in model.named_modules():
            linear = type(module) in (nn.Linear, Conv1D) and matrix(module).is_floating_point()
            if linear or name in blocks:
                hooks.enter_context(module.register_forward_hook(partial(called, name)))
        logits = runner.forward([sample] * count)
    logits = logits.unflatten(0, (count, -1)) if classifier.head.per_token else logits
    linears = [name for name in dict.fromkeys(calls) if name not in blocks]

    output: object = outputs.get(blocks[0]) if blocks else None
    hidden, *rest = output if isinstance(output, tuple) else (output,)
    plain = isinstance(hidden, Tensor) and hidden.shape[:2] == (count, len(sample.ids))
    if not plain or any(x is not None for x in rest) or any(calls.count(b) != 1 for b in blocks):
        blocks = []
    head = None
    if linears and outputs[linears[-1]].shape == logits.shape:
        own = [name for name in linears[-2:] if inputs[name][0].dim() == 2]
        head = _find_head(runner, sample, own or linears[-1:])
    elif linears and outputs[linears[-1]].shape == (count, len(sample.ids), logits.shape[-1]):
        head = _find_head(runner, sample, linears[-1:])
        head = head and head._replace(direct=False)
    tuple_length = len(output) if isinstance(output, tuple) else 0
    back = 1 if classifier.head.per_token else 2
    default = linears[-back] if len(linears) >= back else None
    return Structure(calls, blocks, tuple_length, linears, shared_input, head, default)


@torch.no_grad()
def _find_head(runner: LiveClassifier, sample: Tokens, names: list[str]) -> HeadLayers | None:
    """Finds the activation by making the first Linear return a ramp from -8 to 8."""
    model = runner.model
    first = model.get_submodule(names[0])
    ramp = torch.linspace(-8, 8, len(matrix(first)), dtype=model.dtype, device=model.device)[None]
    with first.register_forward_hook(lambda _, __, output: ramp.expand_as(output)):
        logits = runner.forward([sample])
    if len(names) == 1:
        same = torch.equal(logits, ramp.expand_as(logits))
        return HeadLayers(None, nn.Identity(), 1.0, names[0]) if same else None
    for activation, lipschitz in _ACTIVATIONS.items():
        if torch.equal(model.get_submodule(names[1])(activation(ramp)), logits):
            return HeadLayers(names[0], activation, lipschitz, names[1])
    return None
