"""Under `optimize`, a head in torch never answers from padding that was not computed."""

import pytest
import torch
from torch import nn
from transformers import BertModel, BertPreTrainedModel

import imkern
from tests.support import batch_of, tiny_model

EITHER = pytest.mark.parametrize("frozen", [False, True], ids=["live", "frozen"])


class Pooled(BertPreTrainedModel):
    def __init__(self, pool):
        super().__init__(config := tiny_model(dtype=torch.float32).config)
        self.bert, self.out, self.pool = BertModel(config), nn.Linear(24, 5), pool

    def forward(self, input_ids, attention_mask):
        h = self.bert(input_ids, attention_mask)[0]
        return self.out(self.pool(h, attention_mask[..., None]))


@EITHER
@pytest.mark.parametrize("side", ["right", "left"])
@pytest.mark.parametrize("family", ["bert", "deberta-v2"])
def test_an_answer_never_lies_in_the_padding(family, side, frozen):
    model = tiny_model(family, "AutoModelForQuestionAnswering", torch.float32)
    fast = imkern.optimize(model, frozen=frozen)
    for _ in range(2):  # the first call finds out what the head does
        batch = batch_of(9, *[1, 2] * 8)
        if side == "left":
            batch["attention_mask"] = batch["attention_mask"].flip(1)
        real, got, expected = batch["attention_mask"].bool(), fast(**batch), model(**batch)
        for ours, theirs in zip(got.values(), expected.values(), strict=True):
            torch.testing.assert_close(ours[real], theirs[real])
            assert torch.equal(ours.argmax(1), theirs.where(real, -torch.inf).argmax(1))


@pytest.mark.parametrize("pool", [lambda h, real: h.mean(1), lambda h, real: h.amax(1)])
def test_a_head_that_mixes_padding_in_gets_the_models_answer_or_is_refused(pool):
    model, batch = Pooled(pool).eval(), batch_of(5, 2)
    with pytest.warns(RuntimeWarning, match="hidden states of padding"):
        assert torch.equal(imkern.optimize(model)(**batch), model(**batch))
    fast = imkern.optimize(model, frozen=True)
    with pytest.raises(imkern.ImkernError, match="hidden states of padding"):
        fast(**batch)
    torch.testing.assert_close(fast(**(batch := batch_of(5, 5))), model(**batch))


@EITHER
@pytest.mark.filterwarnings("error::RuntimeWarning")
def test_a_head_that_masks_the_padding_stays_fused(frozen):
    """Its five outputs for five positions are not taken for scores of those."""
    model, batch = Pooled(lambda h, real: (h * real).sum(1) / real.sum(1)).eval(), batch_of(5, 2)
    torch.testing.assert_close(imkern.optimize(model, frozen=frozen)(**batch), model(**batch))


def test_a_loss_over_all_positions_is_the_models_own():
    model = tiny_model("bert", "AutoModelForQuestionAnswering", torch.float32)
    batch = batch_of(5, 2) | dict.fromkeys(
        ("start_positions", "end_positions"), torch.ones(2).long()
    )
    with pytest.warns(RuntimeWarning, match="hidden states of padding"):
        assert torch.equal(imkern.optimize(model)(**batch).loss, model(**batch).loss)
