"""`optimize`, on live weights."""

import copy
from concurrent.futures import ThreadPoolExecutor
from dataclasses import fields

import pytest
import torch
import transformers
from torch.utils._pytree import tree_structure

import imkern
from imkern import IMConfig
from tests.judging import GPU, assert_exact
from tests.support import FUSED_FAMILIES, batch_of, tiny_model

CONFIG = IMConfig(solver="polyak", layers=[2], steps=2, lr=0.1)
CLASSIFIER = "AutoModelForSequenceClassification"
GRAPHED = "auto" if GPU == "cuda" else "torch"  # the stand-in for graphs cannot see into C++


def im_model(family="bert", config=CONFIG, backend="auto"):
    return imkern.apply(tiny_model(family, CLASSIFIER, layers=3).to(GPU), config, backend)


def request(*lengths):
    return {name: value.to(GPU) for name, value in batch_of(*lengths).items()}


@pytest.mark.parametrize("family", FUSED_FAMILIES)
def test_it_is_called_as_the_model_is(family):
    model, batch = im_model(family), request(5, 2)
    fast, labels = (
        imkern.optimize(model, max_batch=2, max_length=8),
        torch.tensor([0, 1], device=GPU),
    )
    assert_exact(fast(**batch, labels=labels), model(**batch, labels=labels))
    assert_exact(fast(batch["input_ids"]), model(batch["input_ids"]))
    assert not fast(**batch).logits.requires_grad
    assert len(fast(**batch, output_hidden_states=True).hidden_states) == 4


@pytest.mark.parametrize("head", ["AutoModel", CLASSIFIER, "AutoModelForTokenClassification"])
def test_an_output_is_as_its_constructor_would_make_it(head):
    got = imkern.optimize(tiny_model(head=head))(**batch_of(5, 2))
    made = type(got)(**got)
    assert [*got] == [*made]
    assert all(getattr(got, field.name) is getattr(made, field.name) for field in fields(got))
    assert tree_structure(got) == tree_structure(made)
    assert_exact(copy.deepcopy(got), made)


@pytest.mark.parametrize("dtype", [torch.bool, torch.uint8, torch.bfloat16], ids=str)
def test_a_mask_may_have_any_dtype(dtype):
    fast, batch = imkern.optimize(tiny_model()), batch_of(5, 2)
    assert_exact(fast(batch["input_ids"], batch["attention_mask"].to(dtype)), fast(**batch))


@pytest.mark.usefixtures("with_graphs")
def test_threads_get_their_own_outputs_and_keep_them():
    model = imkern.apply(tiny_model().to(GPU), IMConfig(solver="polyak", steps=1), GRAPHED)
    fast = imkern.optimize(model, max_batch=2, max_length=20)
    batches = [{"input_ids": request(1 + n % 20)["input_ids"]} for n in range(120)]
    with ThreadPoolExecutor(4) as pool:
        results = list(pool.map(lambda batch: fast(**batch), batches))
    for batch, result in zip(batches, results, strict=True):
        assert_exact(result, model(**batch))


def edit_in_place(model):
    model.bert.encoder.layer[0].attention.self.key.weight.data[3, 4] += 5


def replace_a_weight(model):
    dense = model.bert.encoder.layer[2].output.dense
    dense.weight = torch.nn.Parameter(2 * dense.weight)


def apply_again(model):
    imkern.apply(model, IMConfig.equation9(steps=1))


def hook_a_layer(model):
    model.bert.encoder.layer[0].register_forward_hook(lambda module, args, y: 2 * y)


@pytest.mark.parametrize("change", [edit_in_place, replace_a_weight, apply_again, hook_a_layer])
@pytest.mark.usefixtures("with_graphs")
def test_it_never_serves_stale_weights(change, recwarn):
    model, batch = im_model(backend=GRAPHED), request(5, 2)
    fast = imkern.optimize(model, max_batch=2, max_length=8)
    before = fast(**batch).logits
    change(model)
    assert_exact(fast(**batch), model(**batch))
    assert not torch.allclose(fast(**batch).logits, before)
    assert any("after optimize" in str(w.message) for w in recwarn) == (change is not edit_in_place)


@pytest.mark.skipif(GPU == "cuda", reason="graphs cannot be copied")
def test_a_copy_serves_its_own_weights():
    copied, batch = copy.deepcopy(imkern.optimize(im_model())), request(5, 2)
    edit_in_place(copied.model)
    assert_exact(copied(**batch), copied.model(**batch))


def test_a_text_past_the_models_positions_is_refused():
    fast = imkern.optimize(im_model("roberta"), max_batch=1, max_length=8)
    assert fast(**request(158)).logits.isfinite().all()
    with pytest.raises(ValueError, match="159 tokens long, and this model has 158"):
        fast(**request(159))


def gpt2():
    return transformers.GPT2Model(transformers.GPT2Config(n_layer=1, n_embd=8, n_head=1)).eval()


@pytest.mark.parametrize(
    ("make", "reason"),
    [
        (lambda: tiny_model("deberta", talking_head=True), "talking_head"),
        (lambda: tiny_model(is_decoder=True), "is a decoder"),
        (gpt2, "family 'gpt2'"),
    ],
)
def test_a_model_that_is_not_fused_is_served_with_a_warning(make, reason):
    model, batch = make().to(GPU), request(5, 2)
    with pytest.warns(RuntimeWarning, match=reason):
        fast = imkern.optimize(model)
    assert torch.equal(fast(**batch)[0], model(**batch)[0])


def with_lora():
    peft = pytest.importorskip("peft")
    return peft.get_peft_model(im_model(), peft.LoraConfig(target_modules=["query"])).eval()


@pytest.mark.parametrize(
    ("make", "options", "message"),
    [
        (lambda: im_model().train(), {}, "training mode"),
        (im_model, {"max_batch": 0}, "max_batch=0"),
        (im_model, {"max_length": 161}, "from 1 to 160"),
        (lambda: with_lora().get_base_model(), {}, "Merge it first"),
    ],
)
def test_what_cannot_be_served_is_named(make, options, message):
    with pytest.raises(ValueError, match=message):
        imkern.optimize(make(), **options)
