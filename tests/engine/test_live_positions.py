"""On live weights, DeBERTa projects only the relative positions that a request can reach."""

import pytest
import torch
from torch.utils.flop_counter import FlopCounterMode

import imkern
from tests.engine.test_families import V3, of_real_tokens
from tests.support import batch_of, tiny_model


def optimized(model):
    with pytest.warns(RuntimeWarning, match="relative positions in each call.*frozen=True"):
        return imkern.optimize(model)


@pytest.mark.parametrize(
    "options", [{}, V3, V3 | {"position_buckets": 32}, {"pos_att_type": ["p2c"]}]
)
def test_every_reach_gives_the_models_answers_on_its_present_weights(options):
    fast = optimized(model := tiny_model("deberta-v2", dtype=torch.float32, **options))
    for length in 1, 8, 9, 33, 65:
        model.encoder.rel_embeddings.weight.data.normal_()
        batch = batch_of(length, 1)
        batch["attention_mask"][0, 1 : length // 2] = 0  # a hole keeps its ends apart
        got, expected = (of_real_tokens(own(**batch), batch) for own in (fast, model))
        torch.testing.assert_close(got, expected)


def test_a_short_text_does_not_pay_for_every_bucket():
    fast = optimized(model := tiny_model("deberta-v2", layers=1))
    with FlopCounterMode(display=False) as counter:
        fast(**batch_of(5))
    assert 0 < counter.get_total_flops() <= 2 * 17 * 2 * model.config.hidden_size**2
