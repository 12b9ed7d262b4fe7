"""The settings that decide each family's answers, with the defaults of transformers' classes.

A setting whose default is None is one that a config need not have at all.
"""

from typing import Any

_ENCODER: dict[str, Any] = {
    "vocab_size": 30522,
    "max_position_embeddings": 512,
    "pad_token_id": 0,
    **dict.fromkeys(("is_decoder", "is_causal")),
}
_SIZES = _ENCODER | {
    "hidden_size": 768,
    "num_hidden_layers": 12,
    "num_attention_heads": 12,
    "intermediate_size": 3072,
}
_BERT = _SIZES | {"hidden_act": "gelu", "layer_norm_eps": 1e-12, "type_vocab_size": 2}
_XLM_ROBERTA = _BERT | {"pad_token_id": 1}
_DEBERTA = _BERT | {
    "vocab_size": 50265,
    "type_vocab_size": 0,
    "layer_norm_eps": 1e-7,
    "relative_attention": False,
    "max_relative_positions": -1,
    "position_biased_input": True,
    "pooler_hidden_act": "gelu",
    **dict.fromkeys(("pos_att_type", "embedding_size", "talking_head")),
}
_ROTARY = _BERT | {"rope_parameters": None}

DEFAULTS: dict[str, dict[str, Any]] = {
    "bert": _BERT,
    "roberta": _XLM_ROBERTA | {"vocab_size": 50265},
    "xlm-roberta": _XLM_ROBERTA,
    "camembert": _XLM_ROBERTA,
    "mpnet": _XLM_ROBERTA
    | {"vocab_size": 30527, "type_vocab_size": None, "relative_attention_num_buckets": 32},
    "electra": _BERT
    | {"embedding_size": 128, "hidden_size": 256, "num_attention_heads": 4}
    | {"intermediate_size": 1024},
    "albert": _BERT
    | {"vocab_size": 30000, "embedding_size": 128, "hidden_size": 4096, "hidden_act": "gelu_new"}
    | {"num_attention_heads": 64, "intermediate_size": 16384}
    | {"num_hidden_groups": 1, "inner_group_num": 1},
    "distilbert": _ENCODER
    | {"dim": 768, "n_layers": 6, "n_heads": 12, "hidden_dim": 3072, "activation": "gelu"},
    "modernbert": _SIZES
    | {"vocab_size": 50368, "intermediate_size": 1152, "num_hidden_layers": 22}
    | {"max_position_embeddings": 8192, "pad_token_id": 50283, "local_attention": 128}
    | {"hidden_activation": "gelu", "norm_eps": 1e-5}
    | {"classifier_pooling": "cls", "classifier_activation": "gelu"}
    | dict.fromkeys(("norm_bias", "attention_bias", "mlp_bias", "classifier_bias"), False)
    | dict.fromkeys(("layer_types", "rope_parameters")),
    "deberta": _DEBERTA,
    "deberta-v2": _DEBERTA
    | {"vocab_size": 128100, "hidden_size": 1536, "intermediate_size": 6144}
    | {"num_hidden_layers": 24, "num_attention_heads": 24}
    | dict.fromkeys(("position_buckets", "share_att_key", "norm_rel_ebd"))
    | dict.fromkeys(("conv_kernel_size", "conv_groups", "conv_act")),
    "nomic_bert": _ROTARY
    | {"vocab_size": 30528, "hidden_act": "silu", "max_position_embeddings": 2048},
    "gte": _ROTARY
    | {"vocab_size": 250048, "max_position_embeddings": 8192}
    | {"type_vocab_size": 1, "pad_token_id": 1},
    "jina_embeddings_v3": _ROTARY
    | {"vocab_size": 250002, "hidden_size": 1024, "intermediate_size": 4096}
    | {"num_hidden_layers": 24, "num_attention_heads": 16, "max_position_embeddings": 8194}
    | {"type_vocab_size": 1, "pad_token_id": 1, "layer_norm_eps": 1e-5},
}
ALIASES = {
    "distilbert": {
        "hidden_size": "dim",
        "num_attention_heads": "n_heads",
        "num_hidden_layers": "n_layers",
    }
}
ROPE_THETA = {"nomic_bert": 1000.0, "gte": 160_000.0, "jina_embeddings_v3": 20_000.0}
