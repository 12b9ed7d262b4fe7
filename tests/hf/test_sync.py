"""What is saved is what runs, whatever was done to the model after `apply`."""

import json

import pytest
import torch
import transformers

import imkern
from imkern import IMConfig
from imkern.on_transformers import hooks, sync
from imkern.runtime.folders.families import encoder_layers
from tests.judging import assert_exact
from tests.support import batch_of, clone, tiny_classifier, tiny_model

CONFIG = IMConfig.equation9(layers=[1, 2], steps=1)


def connected(family="bert", config=CONFIG):
    return imkern.apply(tiny_classifier(family, dtype=torch.float64, layers=4), config)


def saved_config(folder):
    return json.loads((folder / "config.json").read_text())


def assert_same(got, expected):
    batch = batch_of(7, 3)
    assert_exact({"out": got.eval()(**batch)[0]}, {"out": expected.eval()(**batch)[0]})


def keep(model, order):
    stack = encoder_layers(model)
    chosen = [stack[number] for number in order]
    del stack[:]
    stack.extend(chosen)


@pytest.mark.parametrize("family", ["bert", "distilbert", "modernbert"])
@pytest.mark.parametrize(
    ("order", "numbers"), [([0, 2, 3], [1]), ([0, 3, 2, 1], [2, 3]), ([0, 2], [1]), ([0, 3], None)]
)
def test_the_record_follows_deleted_and_moved_layers(family, order, numbers, tmp_path):
    keep(model := connected(family), order)
    model.save_pretrained(tmp_path)
    assert saved_config(tmp_path).get("imkern", {}).get("layers") == numbers
    assert_same(imkern.from_pretrained(tmp_path), model)


def test_a_stock_layer_added_where_all_were_connections(tmp_path):
    model = connected(config=IMConfig.equation9(steps=1))
    model.bert.encoder.layer.insert(1, tiny_model().encoder.layer[0])
    model.save_pretrained(tmp_path)
    assert saved_config(tmp_path)["imkern"]["layers"] == [0, 2, 3, 4]
    assert_same(imkern.from_pretrained(tmp_path), model)


def test_a_connection_spliced_into_a_stock_model(tmp_path):
    model = tiny_model()
    model.encoder.layer[0] = connected().bert.encoder.layer[2]
    model.save_pretrained(tmp_path)
    assert_same(imkern.from_pretrained(tmp_path), model)


def two_settings():
    model = connected()
    model.bert.encoder.layer[0] = imkern.apply(
        tiny_model(), IMConfig(solver="polyak")
    ).encoder.layer[0]
    return model


def no_first_layer():
    keep(model := connected("modernbert"), [1, 2])
    return model


def connection_in_the_head():
    model = connected()
    model.extra = model.bert.encoder.layer.pop(1)
    return model


@pytest.mark.parametrize(
    ("make", "message"),
    [
        (two_settings, "one setting for all"),
        (no_first_layer, "Keep the first layer"),
        (connection_in_the_head, "cannot record"),
    ],
)
def test_what_a_config_cannot_hold_is_refused(make, message, tmp_path):
    model = make()
    before = model.config.to_dict()
    with pytest.raises(ValueError, match=message):
        model.save_pretrained(tmp_path / "out")
    assert not (tmp_path / "out").exists()
    assert model.config.to_dict() == before


def test_a_head_around_a_connected_encoder(tmp_path):
    model = tiny_classifier(dtype=torch.float64, layers=3)
    imkern.apply(model.bert, CONFIG)
    model.save_pretrained(tmp_path / "im")
    assert_same(imkern.from_pretrained(tmp_path / "im"), model)
    imkern.remove(model.bert)
    model.save_pretrained(tmp_path / "stock")
    assert saved_config(tmp_path / "stock")["model_type"] == "bert"
    assert_same(imkern.from_pretrained(tmp_path / "stock"), model)


@pytest.mark.filterwarnings("ignore:imkern cannot fuse")
@pytest.mark.parametrize("family", ["bert", "distilbert", "modernbert", "mpnet"])
def test_a_concrete_class_builds_and_loads_an_im_model(family, tmp_path):
    model = connected(family)
    model.save_pretrained(tmp_path)
    assert_same(type(model).from_pretrained(tmp_path), model)
    assert_same(type(model.base_model).from_pretrained(tmp_path), model.base_model)
    built = type(model)(model.config).double()
    built.load_state_dict(model.state_dict())
    assert_same(built, model)
    assert_same(imkern.remove(built), imkern.remove(clone(model)))


def test_a_class_of_another_family_refuses_an_im_config():
    with pytest.raises(ValueError, match="RobertaLayer"):
        transformers.RobertaModel(connected().config)


class Towers(transformers.BertPreTrainedModel):
    """A head of one's own, whose encoders are not where transformers looks for one."""

    def __init__(self, config):
        super().__init__(config)
        self.left, self.right = transformers.BertModel(config), transformers.BertModel(config)
        self.post_init()

    def forward(self, **batch):
        return (self.left(**batch)[0] + self.right(**batch)[0],)


def test_a_class_of_ones_own(tmp_path):
    model = Towers(tiny_model(layers=3).config).double()
    imkern.apply(model.left, CONFIG)
    with pytest.raises(ValueError, match="this Towers cannot record"):
        model.save_pretrained(tmp_path)
    imkern.apply(model.right, CONFIG)
    model.save_pretrained(tmp_path)
    assert_same(Towers.from_pretrained(tmp_path), model)


def test_an_encoder_decoder_is_saved_only_if_its_config_has_the_connections(tmp_path):
    decoder = tiny_model(head="AutoModelForCausalLM", is_decoder=True, add_cross_attention=True)
    late = transformers.EncoderDecoderModel(encoder=tiny_model(layers=3), decoder=decoder)
    imkern.apply(late.encoder, CONFIG)
    with pytest.raises(ValueError, match="cannot record"):
        late.save_pretrained(tmp_path)
    late.config.encoder = late.encoder.config
    late.save_pretrained(tmp_path)
    assert saved_config(tmp_path)["encoder"]["imkern"]["layers"] == [1, 2]


def test_a_stock_model_is_built_and_saved_as_transformers_would(tmp_path):
    config = tiny_model().config
    model = transformers.BertModel(config)
    del model.encoder.layer[0]
    model.save_pretrained(tmp_path)
    assert model.config is config
    assert saved_config(tmp_path)["num_hidden_layers"] == 2


def test_a_function_is_wrapped_once():
    before = transformers.PreTrainedModel.save_pretrained
    sync.install()
    hooks.wrap(transformers.PreTrainedModel, "save_pretrained", print)
    assert transformers.PreTrainedModel.save_pretrained is before
