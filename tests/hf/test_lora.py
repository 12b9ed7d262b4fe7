import peft
import pytest
import torch

import imkern
from imkern import IMConfig
from imkern.on_torch.reference import eager_connections
from imkern.runtime.folders.families import encoder_layers
from tests.judging import assert_exact
from tests.support import batch_of, clone, outputs_and_gradients, save, tiny_model

CONFIG = IMConfig(solver="polyak", steps=2, lr=0.1)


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
    [({"use_dora": True}, "DoRA"), ({"lora_bias": True}, "a bias")],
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

    imkern.remove(model).save_pretrained(tmp_path / "stock")
    assert_exact(imkern.from_pretrained(tmp_path / "stock")(**batch), model(**batch))
    (tmp_path / "im" / "adapter_model.safetensors").rename(tmp_path / "im" / "adapter_model.bin")
    with pytest.raises(FileNotFoundError, match="no pickles"):
        imkern.from_pretrained(tmp_path / "im")


@pytest.fixture
def base(tmp_path):
    """A stock model that knows its folder, as an adapter's base must."""
    return imkern.from_pretrained(save(classifier(), tmp_path / "base"))


def assert_reloads(model, folder):
    model.eval().save_pretrained(folder)
    batch = batch_of(4, 2)
    assert_exact(imkern.from_pretrained(folder)(**batch), model(**batch))


def test_an_adapter_around_a_head_whose_encoder_was_connected(base, tmp_path):
    imkern.apply(base.bert, CONFIG)
    assert_reloads(adapt(base), tmp_path / "adapter")


def test_a_learned_prompt_is_saved_with_the_im_settings(base, tmp_path):
    prompt = peft.PromptTuningConfig(task_type="SEQ_CLS", num_virtual_tokens=2)
    assert_reloads(peft.get_peft_model(imkern.apply(base, CONFIG), prompt), tmp_path / "adapter")


def test_an_adapter_trained_without_its_bases_connections(tmp_path):
    base = imkern.from_pretrained(save(imkern.apply(classifier(), CONFIG), tmp_path / "base"))
    assert_reloads(adapt(imkern.remove(base)), tmp_path / "adapter")


def test_saving_leaves_the_peft_config_as_it_was(base, tmp_path):
    model = adapt(imkern.apply(base, CONFIG))
    before = model.peft_config["default"].to_dict()
    model.save_pretrained(tmp_path / "adapter")
    assert model.peft_config["default"].to_dict() == before


def test_an_adapter_cannot_hold_a_deleted_layer(base, tmp_path):
    del imkern.apply(base, CONFIG).bert.encoder.layer[0]
    with pytest.raises(ValueError, match="does not hold its base model"):
        adapt(base).save_pretrained(tmp_path / "adapter")
    assert not (tmp_path / "adapter").exists()


def test_pefts_keywords_and_the_loading_report(tmp_path):
    """The base has no head, so the adapter names the class and brings the head's weights."""
    folder = save(tiny_model(), tmp_path / "base")
    base = type(classifier()).from_pretrained(folder, num_labels=3)
    model, batch = adapt(base).eval(), batch_of(4, 2)
    model.save_pretrained(tmp_path / "stock")
    expected = {"stock": model(**batch)}
    imkern.apply(model, CONFIG).save_pretrained(tmp_path / "im")
    expected["im"] = model(**batch)
    options = {"adapter_name": "mine", "output_loading_info": True, "dtype": "auto"}
    for name, outputs in expected.items():
        loaded, report = imkern.from_pretrained(
            tmp_path / name, is_trainable=True, num_labels=3, **options
        )
        assert_exact(loaded.eval()(**batch), outputs)
        assert not report["missing_keys"]
        assert (
            sum("lora_A.mine" in n and w.requires_grad for n, w in loaded.named_parameters()) == 6
        )
    frozen = imkern.from_pretrained(tmp_path / "im")
    assert not any("lora_" in n and w.requires_grad for n, w in frozen.named_parameters())


def test_an_adapter_with_no_base_model_is_named(tmp_path):
    adapt(imkern.apply(classifier(), CONFIG)).save_pretrained(tmp_path)
    with pytest.raises(ValueError, match="names no base model"):
        imkern.from_pretrained(tmp_path)


def test_prefix_tuning_is_refused():
    prefix = peft.PrefixTuningConfig(task_type="FEATURE_EXTRACTION", num_virtual_tokens=2)
    model = peft.get_peft_model(imkern.apply(tiny_model(), CONFIG), prefix).double()
    for batch in (batch_of(4, 2), {"input_ids": batch_of(4)["input_ids"]}):
        with pytest.raises(ValueError, match="no prefix tuning"):
            model(**batch)
