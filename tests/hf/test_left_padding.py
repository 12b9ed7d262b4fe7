"""A head that reads position 0 gets a text's first token, on whichever side the padding is."""

import peft
import pytest
import torch

import imkern
from imkern.on_transformers.patch import fuse_stock_layers
from tests.judging import SLOW
from tests.support import batch_of, clone, tiny_classifier, tiny_model

LENGTHS = 5, 2, 4


def left_padded(batch):
    rows = range(len(LENGTHS))
    return {
        name: torch.stack([value[i].roll(max(LENGTHS) - LENGTHS[i], 0) for i in rows])
        for name, value in batch.items()
    }


def fused(model):
    fuse_stock_layers(model)
    return model


ROADS = {
    "connected": lambda model: imkern.apply(model),
    "copied": lambda model: clone(imkern.apply(model)),
    "compiled": lambda model: torch.compile(imkern.apply(model), backend="eager", fullgraph=True),
    "fused": fused,
    "live": imkern.optimize,
    "frozen": lambda model: imkern.optimize(model, frozen=True),
    "connected, frozen": lambda model: imkern.optimize(imkern.apply(model), frozen=True),
}


@pytest.mark.parametrize("family", ["bert", "roberta", "distilbert", "modernbert"])
@pytest.mark.parametrize("road", ROADS)
def test_a_classifier_gives_the_logits_of_the_texts_alone(family, road):
    if road == "compiled" and family != "roberta" and not SLOW:
        pytest.skip("one family is compiled: set IMKERN_SLOW=1")
    torch.compiler.reset()
    model, batch = ROADS[road](tiny_classifier(family)), batch_of(*LENGTHS)
    alone = [model(batch["input_ids"][i : i + 1, :n]).logits for i, n in enumerate(LENGTHS)]
    left = left_padded(batch)
    for got in model(**left), model(*left.values()):
        torch.testing.assert_close(got.logits, torch.cat(alone))


def test_embeddings_and_types_move_with_their_tokens():
    model, batch = imkern.apply(tiny_classifier()), batch_of(*LENGTHS)
    batch["token_type_ids"] = batch["input_ids"] % 2
    batch["inputs_embeds"] = model.get_input_embeddings()(batch.pop("input_ids"))
    assert torch.equal(model(**left_padded(batch)).logits, model(**batch).logits)


@pytest.mark.parametrize("return_dict", [True, False])
def test_a_classifiers_hidden_states_stay_with_their_tokens(return_dict):
    model, batch = imkern.apply(tiny_classifier()), batch_of(*LENGTHS)
    right = model(**batch, output_hidden_states=True).hidden_states
    left = model(**left_padded(batch), output_hidden_states=True, return_dict=return_dict)[1]
    torch.testing.assert_close(left, tuple(left_padded(dict(enumerate(right))).values()))


@pytest.mark.parametrize("family", ["bert", "roberta"])
def test_under_peft(family):
    lora = peft.LoraConfig(task_type="SEQ_CLS", target_modules=["query"], init_lora_weights=False)
    model = peft.get_peft_model(imkern.apply(tiny_classifier(family)), lora).eval()
    batch = batch_of(*LENGTHS)
    assert torch.equal(model(**left_padded(batch)).logits, model(**batch).logits)


@pytest.mark.parametrize("road", ["connected", "live", "frozen"])
def test_a_pooler_reads_the_first_token(road):
    stock = tiny_model(dtype=torch.float32)
    got = ROADS[road](stock)(**left_padded(batch_of(*LENGTHS)))
    first = torch.stack([got[0][i, -length] for i, length in enumerate(LENGTHS)])
    torch.testing.assert_close(got.pooler_output, stock.pooler(first[:, None]))
