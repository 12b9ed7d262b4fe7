"""A config is read as transformers' own classes read it."""

import dataclasses
import json

import pytest
from transformers import CONFIG_MAPPING, AutoConfig, PreTrainedConfig

from imkern import ImkernError
from imkern.runtime.folders.config import read_config
from imkern.runtime.folders.defaults import ALIASES, DEFAULTS
from imkern.runtime.folders.families import SERVED
from imkern.runtime.folders.folder import Folder
from tests.support import SERVED_FAMILIES

# Fields of the classes that change nothing that a classifier, a tagger or an encoder answers.
UNREAD = {
    *("use_cache", "add_cross_attention", "tie_word_embeddings", "sinusoidal_pos_embds", "legacy"),
    *("bos_token_id", "eos_token_id", "cls_token_id", "sep_token_id", "decoder_bias"),
    *("summary_type", "summary_use_proj", "summary_activation", "deterministic_flash_attn"),
    *("sparse_prediction", "sparse_pred_ignore_index"),
    "head_dim",  # which must be the width divided by the heads
}
LEGACY = [
    ("distilbert", {"hidden_size": 24, "n_heads": 3}),
    ("deberta", {"pos_att_type": "C2P | p2c"}),
    ("modernbert", {"global_rope_theta": 5.0, "local_rope_theta": 7.0, "local_attention": 7}),
    ("modernbert", {"global_attn_every_n_layers": 2, "sliding_window": 9}),
    ("modernbert", {"rope_scaling": {"rope_type": "yarn", "factor": 2.0}}),
    ("modernbert", {"rope_parameters": {"full_attention": {"rope_theta": 3.0}}}),
    ("nomic_bert", {"rope_theta": 50.0, "rope_scaling": None}),
    ("nomic_bert", {"rope_scaling": {"type": "linear", "factor": 2.0}}),
    ("gte", {"rope_parameters": {"rope_type": "yarn", "factor": 2.0}, "rope_theta": 9.0}),
    ("bert", {"num_labels": 3, "torch_dtype": "float16", "pad_token_id": None}),
    ("bert", {"id2label": {"1": "b", "0": "a"}, "dtype": "bfloat16", "torch_dtype": "float16"}),
    ("bert", {"id2label": {"0": "a"}, "num_labels": 3}),
]


def folder_with(path, family, fields):
    (path / "config.json").write_text(json.dumps({"model_type": family} | fields))
    return Folder.open(path)


@pytest.mark.parametrize(("family", "fields"), [*((name, {}) for name in SERVED), *LEGACY], ids=str)
def test_each_setting_is_what_transformers_reads(family, fields, tmp_path):
    if family not in SERVED_FAMILIES:
        pytest.skip("this transformers lacks the family")
    ours = read_config(folder_with(tmp_path, family, fields))[0]
    theirs = AutoConfig.from_pretrained(tmp_path)
    (getattr(theirs, "rope_parameters", None) or {}).pop("type", None)  # it is also `rope_type`
    common = "id2label", "num_labels", "architectures", "problem_type", "sliding_window"
    for key in *DEFAULTS[family], *ALIASES.get(family, ()), *common:
        assert (getattr(ours, key, None) or None) == (getattr(theirs, key, None) or None), key
    assert ours.dtype == theirs.to_dict()["dtype"]


@pytest.mark.parametrize("family", SERVED_FAMILIES)
def test_the_table_leaves_out_no_field_that_decides_an_answer(family):
    kind = CONFIG_MAPPING[family]
    own, general = ({f.name for f in dataclasses.fields(k)} for k in (kind, PreTrainedConfig))
    training = {name for name in own if "dropout" in name or "initializer" in name}
    assert own - general - training - UNREAD <= DEFAULTS[family].keys()
    assert kind.attribute_map == ALIASES.get(family, {})


@pytest.mark.parametrize(
    ("family", "fields", "message"),
    [
        ("bert", {"hidden_size": "24"}, "its hidden_size is '24'"),
        ("modernbert", {"layer_types": ["full_attention"]}, "for each layer"),
        ("bert", {"num_labels": 1, "problem_type": "single_label_classification"}, "one label"),
        ("nomic_bert", {"auto_map": {"AutoModel": "a.B"}, "prenorm": True}, "prenorm=True"),
    ],
)
def test_what_cannot_be_followed_is_named(family, fields, message, tmp_path):
    with pytest.raises(ImkernError, match=message):
        read_config(folder_with(tmp_path, family, fields))
