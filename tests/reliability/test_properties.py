"""Any sizes, mask, strides, precision and settings, on every back end, against fp64 autograd."""

import pytest
import torch
from hypothesis import given, settings
from hypothesis import strategies as st

import imkern
from imkern import IMConfig
from imkern.runtime.folders.families import encoder_layers
from imkern.runtime.solvers import SOLVERS
from tests.judging import BACKENDS, DTYPES, MODEL, assert_as_accurate
from tests.support import BLOCK_FAMILIES, clone, outputs_and_gradients, reference, tiny_layer

CONFIGS = st.builds(
    lambda lr, **others: IMConfig(**others, **{} if others["solver"] == "anderson" else {"lr": lr}),
    steps=st.integers(0, 3),
    solver=st.sampled_from(list(SOLVERS)),
    lr=st.sampled_from([0.005, 0.02]),
    step_size=st.sampled_from([0.1, 0.5]),
    phi=st.sampled_from(["increment", "layer"]),
    backward=st.sampled_from(["unrolled", "first_order"]),
)
LAYOUTS = {
    "dense": lambda t: t,
    "reversed": lambda t: t.transpose(0, -1).contiguous().transpose(0, -1),
    "every other": lambda t: torch.stack([t, t], -1)[..., 0],
    "misaligned": lambda t: torch.cat([t.new_zeros(1), t.flatten()])[1:].view(t.shape),
}


def laid_out(model, layout):
    layer = encoder_layers(model)[0]
    for weight in layer.parameters():
        weight.data = layout(weight.data)
    layer.register_forward_pre_hook(lambda _, args: (layout(args[0]), *args[1:]))
    return model


def joined(results):
    """A small tensor's error is mostly luck, so in fewer bits the gradients are judged as one."""
    output, *grads = results.values()
    return {"output": output, "gradients": torch.cat([grad.flatten() for grad in grads])}


@pytest.mark.parametrize("dtype", DTYPES, ids=str)
@pytest.mark.parametrize("backend", BACKENDS, ids=lambda backend: backend.name)
def test_any_problem(backend, dtype):
    @settings(
        max_examples=2 if backend.interpreted else 25,
        derandomize=True,
        deadline=None,
        database=None,
    )
    @given(
        heads=st.integers(1, 3),
        width=st.integers(4, 35),
        inner=st.integers(1, 70),
        shape=st.tuples(st.integers(1, 4), st.integers(2, 20)),
        config=CONFIGS,
        layout=st.sampled_from(sorted(LAYOUTS)),
        recompute=st.booleans(),
        family=st.sampled_from(BLOCK_FAMILIES),
    )
    def check(heads, width, inner, shape, config, layout, recompute, family):
        torch.manual_seed(0)
        width += width % 2 * (family == "modernbert")  # rotary positions turn pairs
        model = tiny_layer(family, dtype=dtype, hidden=heads * width, heads=heads, inner=inner)
        ids, mask = torch.randint(3, 50, shape), torch.randint(2, shape)
        mask[0, :2] = 1
        model, batch = model.to(backend.device), {"input_ids": ids, "attention_mask": mask}
        fused = imkern.apply(clone(model), config, backend.name, recompute=recompute)
        results = [
            outputs_and_gradients(laid_out(fused, LAYOUTS[layout]), batch),
            reference(model, batch, config),
            reference(clone(model, torch.float64), batch, config),
        ]
        assert_as_accurate(*(results if dtype == torch.float64 else map(joined, results)), MODEL)

    check()
