import peft
import pytest
import torch

import imkern
from imkern import IMConfig
from imkern.models.families import encoder_layers
from imkern.reference import eager_connections
from tests.judging import assert_exact
from tests.support import batch_of, clone, outputs_and_gradients, tiny_model

CONFIG = IMConfig(steps=2, lr=0.1)


def classifier():
    return tiny_model(head="AutoModelForSequenceClassification", num_labels=3)


def adapt(model, **options):
    targets = ["query", "value", "intermediate.dense"]
    lora = peft.LoraConfig(
        task_type="SEQ_CLS", r=2, target_modules=targets, init_lora_weights=False, **options
    )
    torch.manual_seed(1)
    return peft.get_peft_model(model, lora).double()


def expected(stock, batch):
    with eager_connections(encoder_layers(stock.get_base_model()), batch["attention_mask"], CONFIG):
        return outputs_and_gradients(stock, batch)


@pytest.mark.parametrize("order", ["apply first", "adapt first"])
def test_lora_trains_on_the_fused_path(order):
    model, batch = classifier(), batch_of(4, 2)
    if order == "apply first":
        fused = adapt(imkern.apply(clone(model), CONFIG, "cpu"))
    else:
        fused = imkern.apply(adapt(clone(model)), CONFIG, "cpu")
    got = outputs_and_gradients(fused.train(), batch)
    assert sum("lora_" in name for name in got) == 12
    assert_exact(got, expected(adapt(model), batch))


def test_disabling_and_merging():
    plain, batch = imkern.apply(classifier(), CONFIG, "cpu"), batch_of(4, 2)
    model = adapt(clone(plain)).eval()
    adapted = model(**batch)
    assert not torch.allclose(adapted.logits, plain(**batch).logits)
    with model.disable_adapter():
        assert_exact(model(**batch), plain(**batch))
    model.merge_adapter()
    assert_exact(model(**batch), adapted)
    assert_exact(model.merge_and_unload()(**batch), adapted)


@pytest.mark.parametrize(
    ("options", "message"),
    [({"use_dora": True}, "DoRA"), ({"lora_dropout": 1e-12}, "lora_dropout")],
)
def test_other_adapters_run_by_autograd(options, message):
    model, batch = adapt(classifier(), **options).train(), batch_of(4, 2)
    with pytest.warns(RuntimeWarning, match=message):
        got = outputs_and_gradients(imkern.apply(clone(model), CONFIG), batch)
    assert_exact(got, expected(model, batch))


def test_an_adapter_is_saved_with_the_im_settings(tmp_path):
    classifier().save_pretrained(tmp_path / "base")
    base, batch = type(classifier()).from_pretrained(tmp_path / "base"), batch_of(4, 2)
    model = adapt(imkern.apply(clone(base), CONFIG)).eval()
    model.save_pretrained(tmp_path / "im")
    loaded = imkern.from_pretrained(tmp_path / "im", "cpu")
    assert_exact(loaded(**batch), model(**batch))
    with pytest.warns(UserWarning, match="imkern_model_config"):
        peft.PeftModel.from_pretrained(base, tmp_path / "im")

    imkern.remove(model).save_pretrained(tmp_path / "stock")
    assert_exact(imkern.from_pretrained(tmp_path / "stock")(**batch), model(**batch))
    (tmp_path / "im" / "adapter_model.safetensors").rename(tmp_path / "im" / "adapter_model.bin")
    with pytest.raises(FileNotFoundError, match="no pickles"):
        imkern.from_pretrained(tmp_path / "im")
