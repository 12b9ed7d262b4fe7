"""Repairing a model whose object computes something other than its saved weights do."""

from functools import partial

import pytest
import torch
from accelerate import Accelerator, cpu_offload
from accelerate.hooks import AlignDevicesHook, add_hook_to_module
from accelerate.state import AcceleratorState

import imkern
from imkern import IMConfig
from imkern.on_transformers.copies import left_out, shared_copy
from imkern.tools.warp.certify.verify import verify
from tests.support import clone, tiny_classifier
from tests.warp.cases import INNER, TOKENIZER, changed, logits_of, problem


def mixed_precision(model):
    """What Trainer(bf16=True) leaves behind."""
    AcceleratorState._reset_state(True)
    try:
        return Accelerator(cpu=True, mixed_precision="bf16").prepare(model)
    finally:
        AcceleratorState._reset_state(True)


def compiled_forward(model):
    model.forward = torch.compile(model.forward, backend="eager")


def compiled_layer(model):
    layers = model.bert.encoder.layer
    layers[1] = torch.compile(layers[1], backend="eager")


def doubled(module, method):
    inner = getattr(module, method)
    setattr(module, method, lambda *args: 2 * inner(*args))


def placed(model, wrapped_first):
    """As by a device_map, with a wrapper within its hook or around it."""
    steps = partial(doubled, method="forward"), partial(add_hook_to_module, hook=AlignDevicesHook())
    for step in steps if wrapped_first else reversed(steps):
        step(model.classifier)


def hooked(model):
    model.classifier.register_forward_hook(lambda _, __, logits: logits + torch.tensor([3.0, 0]))


def hooked_before(model):
    model.bert.pooler.register_forward_pre_hook(lambda _, inputs: (-inputs[0],))


WRAPPINGS = {
    "a wrapper on the model's forward": [mixed_precision],
    "torch.compile on the model's forward": [compiled_forward],
    "torch.compile on the model": [
        lambda model: model.compile(backend="eager"),
        lambda model: torch.compile(model, backend="eager"),
    ],
    "torch.compile on bert.encoder.layer.1": [compiled_layer],
    "a wrapper on bert.pooler.dense's forward": [
        lambda model: doubled(model.bert.pooler.dense, "forward")
    ],
    "a wrapper on bert.encoder.layer.1's feed_forward_chunk": [
        lambda model: doubled(model.bert.encoder.layer[1], "feed_forward_chunk")
    ],
    "a wrapper on classifier's forward": [partial(placed, wrapped_first=x) for x in (True, False)],
    "a forward hook on classifier": [hooked],
    "a forward hook on bert.pooler": [hooked_before],
}


@pytest.fixture(scope="module", params=[None, INNER], ids=["head", "im"])
def plain(request):
    """A model, its rows, the options, and its repair."""
    torch.manual_seed(0)
    model, options = tiny_classifier(), {"layer": request.param, "holdout": False}
    if request.param:
        imkern.apply(model, IMConfig(solver="polyak", steps=1, layers=[0]))
    rows = problem(model, 2, 6)
    return model, rows, options, imkern.repair(clone(model), TOKENIZER, *rows, **options)


@pytest.mark.parametrize(
    ("named", "wrap"), [(named, wrap) for named, wraps in WRAPPINGS.items() for wrap in wraps]
)
def test_the_repair_is_that_of_the_saved_weights(plain, named, wrap):
    original, rows, options, expected = plain
    model = clone(original)
    if (outer := wrap(model)) is not None:
        model = outer
    result = imkern.repair(model, TOKENIZER, *rows, **options)
    assert result.success
    assert result.rows == expected.rows
    assert result.patch.repaired_fingerprint == expected.patch.repaired_fingerprint
    assert f"also has {named}." in str(result)
    assert left_out(model) == [named]
    assert changed(shared_copy(result.patch.revert(model)), original) == []


def test_what_is_saved_verifies_and_the_object_keeps_its_wrappers(tmp_path):
    model = tiny_classifier()
    rows = problem(model)
    compiled_layer(model)
    forward = mixed_precision(model).forward
    imkern.repair(model, TOKENIZER, *rows, holdout=False).save(tmp_path)
    assert verify(tmp_path, "cpu")["problems"] == []
    assert model.forward is forward


def test_what_changes_no_output_is_not_mentioned():
    model = imkern.apply(tiny_classifier(), IMConfig(solver="polyak", steps=1))
    rows = problem(model)[0]
    model.forward = model.forward  # as accelerate's unwrap_model leaves it
    model.enable_input_require_grads()
    model(torch.tensor([[2, 9, 3]]), output_hidden_states=True)  # transformers then keeps hooks
    add_hook_to_module(model.classifier, AlignDevicesHook("cpu"))
    copy = shared_copy(model, ["classifier.weight"])
    assert (left_out(model), copy.classifier._hf_hook.execution_device) == ([], "cpu")
    expected = logits_of(model, rows)
    model.classifier.weight.data.zero_()
    assert torch.equal(logits_of(copy, rows), expected)


def test_a_global_hook_is_mentioned():
    model = tiny_classifier()
    with torch.nn.modules.module.register_module_forward_hook(lambda *_: None):
        assert "Global forward hooks" in str(imkern.repair(model, TOKENIZER, problem(model)[0]))


def test_offloaded_weights_are_refused():
    model = tiny_classifier()
    with pytest.raises(ValueError, match="without offloading"):
        imkern.repair(cpu_offload(model, "cpu"), TOKENIZER, [{"text": "a film", "label": 0}])
