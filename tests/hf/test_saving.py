import json

import peft
import pytest
import torch
import transformers
from safetensors.torch import load_file

import imkern
from imkern import IMConfig
from tests.judging import assert_exact, run_python
from tests.support import FUSED_FAMILIES, batch_of, tiny_model

CONFIG = IMConfig.equation9(layers=[1], steps=2)
IDS = [[5, 9, 4, 7]]


def classifier(family="bert"):
    return tiny_model(family, "AutoModelForSequenceClassification")


@pytest.fixture
def folder(tmp_path):
    imkern.apply(classifier(), CONFIG).save_pretrained(tmp_path)
    return tmp_path


def edit_config(folder, change):
    fields = json.loads((folder / "config.json").read_text())
    change(fields)
    (folder / "config.json").write_text(json.dumps(fields))


@pytest.mark.filterwarnings("ignore:imkern cannot fuse")
def test_the_same_logits_in_a_new_process(tmp_path):
    expected = {}
    for family in [*FUSED_FAMILIES, "mpnet"]:
        # No stock layer: ModernBERT's rounds to fp32 in a process without our conftest.
        model = imkern.apply(classifier(family), IMConfig.equation9(steps=2))
        model.save_pretrained(tmp_path / family)
        expected[family] = model(torch.tensor(IDS)).logits
    script = f"""
import imkern, pathlib, sys, torch, transformers
from safetensors.torch import save_file
try:
    transformers.AutoModel.from_pretrained(sys.argv[1] + "/bert")
except ValueError as error:
    print(error)
models = {{path.name: imkern.from_pretrained(path) for path in pathlib.Path(sys.argv[1]).iterdir()}}
save_file({{n: m(torch.tensor({IDS})).logits for n, m in models.items()}}, sys.argv[1] + "/logits")
again = transformers.AutoModel.from_pretrained(sys.argv[1] + "/bert")  # as a trainer might
assert "IM connection" in repr(again)

assert "peft" not in sys.modules
import peft
prompt = peft.PromptTuningConfig(task_type="SEQ_CLS", num_virtual_tokens=2)
peft.get_peft_model(models["bert"], prompt).save_pretrained(sys.argv[1] + "/adapter")
print(type(peft.PeftConfig.from_pretrained(sys.argv[1] + "/adapter")).__module__)
"""
    printed = run_python("-c", script, tmp_path)
    # With no imkern.auto, the Auto classes refuse at first, and peft reads the settings.
    assert "im-bert" in printed
    assert "imkern.on_transformers.lora" in printed
    assert_exact(load_file(tmp_path / "logits"), expected)


def test_format_1_opens(tmp_path):
    """Written out by hand: folders like this one must open in every later release."""
    model, batch = classifier(), batch_of(4)
    model.save_pretrained(tmp_path)
    record = json.loads(
        '{"format": 1, "layers": [1], "steps": 2, "solver": "gradient", "lr": 0.1, '
        '"step_size": 0.1, "phi": "layer", "backward": "unrolled", "tol": null}'
    )
    edit_config(tmp_path, lambda fields: fields.update(model_type="im-bert", imkern=record))
    loaded = imkern.from_pretrained(tmp_path)
    assert_exact(loaded(**batch), imkern.apply(model, CONFIG)(**batch))


def test_saving_again_changes_nothing(folder):
    (model := imkern.from_pretrained(folder)).save_pretrained(folder / "again")
    assert (folder / "again" / "config.json").read_text() == (folder / "config.json").read_text()
    again = imkern.from_pretrained(folder / "again")
    torch.testing.assert_close(again.state_dict(), model.state_dict(), rtol=0, atol=0)


def test_options_reach_transformers(folder):
    model = imkern.from_pretrained(
        folder, "torch", dtype=torch.bfloat16, output_hidden_states=True, local_files_only=True
    )
    assert [state.dtype for state in model(**batch_of(3)).hidden_states] == [torch.bfloat16] * 3


def test_after_remove_a_stock_model_is_saved(folder):
    imkern.remove(imkern.from_pretrained(folder)).save_pretrained(folder / "stock")
    assert not hasattr(transformers.AutoConfig.from_pretrained(folder / "stock"), "imkern")
    assert "IM connection" not in repr(imkern.from_pretrained(folder / "stock"))


def test_a_plain_model_loads_as_it_was_saved(tmp_path):
    model, batch = classifier("distilbert"), batch_of(4, 2)
    model.save_pretrained(tmp_path)
    loaded, fused = imkern.from_pretrained(tmp_path), imkern.from_pretrained(tmp_path, "torch")
    assert ("fused" in repr(loaded), "fused" in repr(fused)) == (False, True)
    for one in (loaded, fused, imkern.optimize(loaded), imkern.remove(fused)):
        assert_exact(one(**batch), model(**batch))


def test_a_plain_model_of_any_family_loads_but_not_on_a_named_back_end(tmp_path):
    config = transformers.GPT2Config(n_layer=1, n_embd=8, n_head=1, vocab_size=50)
    (model := transformers.GPT2Model(config).eval()).save_pretrained(tmp_path)
    ids = torch.tensor(IDS)
    assert torch.equal(imkern.from_pretrained(tmp_path)(ids)[0], model(ids)[0])
    with pytest.raises(ValueError, match="no kernels for the family 'gpt2'"):
        imkern.from_pretrained(tmp_path, "cpu")


@pytest.mark.parametrize(
    "options",
    [
        {"dtype": "auto"},
        {"torch_dtype": "auto"},
        {"dtype": "float64", "device_map": "cpu", "low_cpu_mem_usage": True},
        {"is_trainable": True, "trust_remote_code": False, "use_safetensors": True},
        {"dtype": None, "revision": None, "subfolder": None, "proxies": None},
        {"attn_implementation": "eager"},
    ],
    ids=lambda options: next(iter(options)),
)
def test_usual_keywords_give_the_same_model(folder, options):
    batch, loaded = batch_of(4, 2), imkern.from_pretrained(folder, **options)
    assert_exact(loaded(**batch), imkern.from_pretrained(folder)(**batch))
    assert loaded.dtype == torch.float64
    assert loaded.config._attn_implementation == options.get("attn_implementation", "sdpa")
    assert all(weight.requires_grad for weight in loaded.parameters())


def test_a_new_head_and_the_loading_report(folder):
    model, report = imkern.from_pretrained(
        folder, num_labels=5, ignore_mismatched_sizes=True, output_loading_info=True
    )
    assert {one[0] for one in report["mismatched_keys"]} == {"classifier.weight", "classifier.bias"}
    assert model(**batch_of(3)).logits.shape == (1, 5)
    assert "IM connection" in repr(model)


def test_a_folder_that_names_no_class_gives_the_base_model(tmp_path):
    model, batch = tiny_model(), batch_of(4, 2)
    model.save_pretrained(tmp_path)
    edit_config(tmp_path, lambda fields: fields.pop("architectures"))
    assert_exact(imkern.from_pretrained(tmp_path)(**batch), model(**batch))


def test_a_folder_saved_again_without_imkern_opens_with_a_warning(folder):
    batch, connected = batch_of(4, 2), imkern.from_pretrained(folder)
    edit_config(folder, lambda fields: fields.update(model_type="bert"))
    with pytest.warns(UserWarning, match="opens as an IM model"):
        assert_exact(imkern.from_pretrained(folder)(**batch), connected(**batch))
    with pytest.warns(UserWarning, match="opens as a stock model"):
        stock = transformers.AutoModelForSequenceClassification.from_pretrained(folder)
    assert_exact(stock(**batch), imkern.remove(connected)(**batch))
    stock.save_pretrained(folder / "again")
    assert "imkern" not in json.loads((folder / "again" / "config.json").read_text())


@pytest.mark.parametrize(
    ("change", "message"),
    [
        (lambda fields: fields["imkern"].update(format=99), "upgrade imkern"),
        (lambda fields: fields["imkern"].pop("lr"), r"missing or unknown settings: \['lr'\]"),
        (lambda fields: fields["imkern"].update(steps=-1), "steps=-1"),
        (lambda fields: fields.pop("imkern"), "entry is None"),
        (lambda fields: fields.update(architectures=["Mine"]), "holds a Mine"),
    ],
)
def test_a_damaged_config_is_named(folder, change, message):
    edit_config(folder, change)
    with pytest.raises(ValueError, match=message):
        imkern.from_pretrained(folder)


def test_a_missing_model_is_named(tmp_path):
    with pytest.raises(FileNotFoundError, match="no folder"):
        imkern.from_pretrained(tmp_path / "absent")
    with pytest.raises(FileNotFoundError, match=r"no config\.json"):
        imkern.from_pretrained(tmp_path)


def test_a_pickle_is_never_loaded(folder):
    torch.save(load_file(folder / "model.safetensors"), folder / "pytorch_model.bin")
    (folder / "model.safetensors").unlink()
    with pytest.raises(ValueError, match="asks for a pickle"):
        imkern.from_pretrained(folder, use_safetensors=False)
    with pytest.raises(OSError, match=r"model\.safetensors"):
        imkern.from_pretrained(folder)


def test_without_imkern_nothing_loads_it_as_a_stock_model(tmp_path):
    families = ["bert", "distilbert", "modernbert"]
    for family in families:
        imkern.apply(classifier(family)).save_pretrained(tmp_path / family)
    (base := classifier()).save_pretrained(tmp_path / "base")
    base.name_or_path = str(tmp_path / "base")
    adapted = peft.get_peft_model(
        imkern.apply(base), peft.LoraConfig(task_type="SEQ_CLS", target_modules=["query"])
    )
    adapted.save_pretrained(tmp_path / "adapter")
    script = """
import os, peft, sys, transformers as t
os.chdir(sys.argv[1])
base = lambda: t.BertForSequenceClassification.from_pretrained("base")
for load in (
    lambda: t.BertModel.from_pretrained("bert"),
    lambda: t.BertModel(t.BertConfig.from_json_file("bert/config.json")),
    lambda: t.DistilBertForSequenceClassification.from_pretrained("distilbert"),
    lambda: t.ModernBertModel.from_pretrained("modernbert"),
    lambda: peft.PeftModel.from_pretrained(base(), "adapter"),
    lambda: peft.AutoPeftModelForSequenceClassification.from_pretrained("adapter"),
    lambda: base().load_adapter("adapter"),
):
    try: load()
    except KeyError as error: print("`import imkern.auto`" in str(error))
"""
    assert run_python("-c", script, tmp_path).split() == ["True"] * 7
