"""LoRA in training: its terms stay apart from the weights, and its dropout is fused."""

from contextlib import nullcontext
from functools import partial

import peft
import pytest
import torch

import imkern
from imkern import IMConfig
from imkern.on_torch.autograd import ops
from imkern.on_torch.kernels.torch.dropout import mask
from imkern.on_torch.reference import eager_connections
from imkern.on_transformers.patch import overriding
from imkern.runtime.contract import Dropout
from imkern.runtime.folders.families import encoder_layers, family_of
from tests.judging import CPU, assert_exact, error
from tests.solvers.test_other_families import _debertas_norm_keeps_fp64  # noqa: F401
from tests.support import batch_of, clone, outputs_and_gradients, tiny_model

pytestmark = pytest.mark.filterwarnings("error:imkern cannot fuse")
SEED = torch.tensor([12345678901234])


def adapted(family="bert", names=("default",), **sizes):
    """Every Linear of the layers' blocks has each adapter, and only they drop anything."""
    model = tiny_model(family, **sizes)
    paths = family_of(model).paths
    targets = [paths.modules[name] for names in paths.block.PRODUCTS.values() for name in names]
    for name in names:
        config = peft.LoraConfig(
            r=3, target_modules=targets, init_lora_weights=False, lora_dropout=0.25
        )
        peft.inject_adapter_in_model(config, model, name)
    for module in model.modules():
        if isinstance(module, peft.tuners.lora.LoraLayer):
            module.set_adapter(list(names))
    return model.to(model.dtype).train(), dict.fromkeys(targets)


def with_the_kernels_masks(model, targets, real):
    rows = real.flatten().cumsum(0).view_as(real) - 1

    def drop(x, site):
        return x * mask(Dropout(0.25, SEED, site), rows, x.shape[-1], x.dtype)

    for layer in encoder_layers(model):
        dropouts = [
            own for path in targets for own in layer.get_submodule(path).lora_dropout.values()
        ]
        for site, dropout in enumerate(dropouts, 3 + model.config.num_attention_heads):
            dropout.forward = partial(drop, site=site)
    return model


def assert_has_pefts_gradients(model, targets, config, backend):
    batch, fused = batch_of(5, 2, 3), clone(model, backend.device)
    imkern.apply(fused, config, backend.name) if config else imkern.fuse(fused, backend.name)
    with overriding(fused.modules(), run=partial(ops.run, seed=SEED.to(backend.device))):
        got = outputs_and_gradients(fused, batch)
    layers, real = encoder_layers(model), batch["attention_mask"]
    with eager_connections(layers, real, config) if config else nullcontext():
        assert_exact(
            got, outputs_and_gradients(with_the_kernels_masks(model, targets, real), batch)
        )


def test_on_every_back_end(backend):
    assert_has_pefts_gradients(*adapted(layers=1), None, backend)


@pytest.mark.parametrize("family", ["modernbert", "deberta", "mpnet", "nomic_bert"])
def test_in_every_kind_of_layer(family):
    assert_has_pefts_gradients(*adapted(family), None, CPU)


@pytest.mark.parametrize("config", [IMConfig(steps=3), IMConfig(solver="polyak", steps=2, lr=0.1)])
def test_within_a_connection(config):
    assert_has_pefts_gradients(*adapted(), config, CPU)


@pytest.mark.filterwarnings("ignore:Already found a `peft_config`")
def test_two_adapters_each_have_a_mask_and_their_base_may_train():
    model, targets = adapted(names=("one", "two"))
    encoder_layers(model)[0].output.dense.base_layer.weight.requires_grad_()
    assert_has_pefts_gradients(model, targets, None, CPU)


def test_the_masks_come_from_torchs_seed_and_eval_has_none():
    (model, _), batch = adapted(), batch_of(5, 5)
    stock, model = clone(model).eval(), imkern.fuse(model, "cpu")

    def output(seed):
        torch.manual_seed(seed)
        return model(**batch)[0]

    assert torch.equal(output(1), output(1))
    assert error(output(1), output(2)) > 0.01
    assert_exact({"h": model.eval()(**batch)[0]}, {"h": stock(**batch)[0]})


def test_it_compiles_as_one_graph():
    torch.compiler.reset()
    model, batch = imkern.fuse(adapted(layers=1)[0], "cpu"), batch_of(5, 2)
    compiled = clone(model)
    compiled.compile(backend="aot_eager", fullgraph=True)
    results = []
    for own in model, compiled:
        torch.manual_seed(1)
        results.append(outputs_and_gradients(own, batch))
    assert_exact(*results)
