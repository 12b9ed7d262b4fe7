"""What the kernels cannot reproduce runs by autograd, with a warning, and is never skipped."""

import pytest
import torch

import imkern
from imkern import IMConfig
from tests.judging import assert_exact
from tests.support import batch_of, clone, outputs_and_gradients, reference, tiny_model

CONFIG = IMConfig(solver="polyak", steps=2, lr=0.1)


class Doubled(torch.nn.Linear):
    def forward(self, x):
        return 2 * super().forward(x)


def swap_class(layer):
    layer.output.dense.__class__ = Doubled


def add_hook(layer):
    layer.attention.self.query.register_forward_hook(lambda module, args, y: 2 * y)


def swap_forward(layer):
    layer.intermediate.forward = lambda x: layer.intermediate.dense(x).tanh()


def drop_gain(layer):
    layer.output.LayerNorm.weight = None


def swap_activation(layer):
    layer.intermediate.intermediate_act_fn = torch.nn.Mish()


CHANGES = {
    swap_class: "output.dense is a .*Doubled",
    add_hook: "attention.self.query has a hook",
    swap_forward: "intermediate has its forward method replaced",
    drop_gain: "output.LayerNorm has no floating-point weight",
    swap_activation: "intermediate_act_fn is a .*Mish",
}


@pytest.mark.parametrize("change", CHANGES)
def test_a_change_made_after_apply_takes_effect(change):
    model, batch = tiny_model(), batch_of(4, 2)
    auto, named = (imkern.apply(clone(model), CONFIG, backend) for backend in ("auto", "cpu"))
    for one in (model, auto, named):
        change(one.encoder.layer[1])
    with pytest.warns(RuntimeWarning, match=CHANGES[change]):
        got = outputs_and_gradients(auto, batch)
    assert_exact(got, reference(model, batch, CONFIG))
    with pytest.raises(ValueError, match=CHANGES[change]):
        named(**batch)


@pytest.mark.filterwarnings("ignore:imkern cannot fuse")
@pytest.mark.parametrize(
    ("family", "config"), [("mpnet", CONFIG), ("deberta-v2", IMConfig(solver="anderson", steps=3))]
)
def test_layers_that_return_tuples(family, config):
    model, batch = tiny_model(family, hidden_act="mish"), batch_of(5, 3)
    with pytest.warns(RuntimeWarning, match="Mish.*eager autograd"):
        patched = imkern.apply(clone(model), config)
    got = outputs_and_gradients(patched, batch)
    assert_exact(got, reference(model, batch, config))
    with torch.inference_mode():
        alone = patched(batch["input_ids"][1:, :3])[0][0]
    assert_exact({"h": alone}, {"h": got["output"][5:]})


@pytest.mark.filterwarnings("ignore:imkern cannot fuse")
@pytest.mark.parametrize("reentrant", [True, False])
def test_under_gradient_checkpointing(reentrant):
    model, batch = tiny_model(hidden_act="mish").train(), batch_of(4, 2)
    patched = imkern.apply(clone(model), CONFIG)
    patched.gradient_checkpointing_enable({"use_reentrant": reentrant})
    assert_exact(outputs_and_gradients(patched, batch), reference(model, batch, CONFIG))


def test_a_local_layer_that_falls_back_gets_its_mask():
    model, batch = tiny_model("modernbert"), batch_of(7, 4)
    patched = imkern.apply(clone(model), CONFIG)
    for one in (model, patched):
        one.layers[1].mlp.Wo.register_forward_hook(lambda module, args, y: 2 * y)
    with pytest.warns(RuntimeWarning, match="mlp.Wo has a hook"):
        assert_exact(outputs_and_gradients(patched, batch), reference(model, batch, CONFIG))
