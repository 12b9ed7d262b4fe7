"""Where each supported family of encoders keeps its weights, and which config keys it reads.

A live model and a file of weights are read alike by this table. It imports no model's class.
"""

from __future__ import annotations

from collections.abc import Mapping, Sequence
from dataclasses import dataclass, replace
from typing import TYPE_CHECKING, Any, NamedTuple, cast

from imkern.errors import ImkernError
from imkern.runtime.blocks import Block, GatedPostNorm, PostNorm, PreNorm
from imkern.runtime.solvers.config import IMConfig

if TYPE_CHECKING:
    from torch import nn
    from transformers import PreTrainedModel

NO_LIMIT = 2**20
LOCAL = "sliding_attention"


class UnfusableError(ImkernError):
    """The kernels would not compute what this model does."""


@dataclass(frozen=True)
class Paths:
    """Dotted, from a layer."""

    block: type[Block[Any, Any]]
    modules: Mapping[str, str]  # keyed by the block's `MODULES`
    activation: str
    # For training, by site: on attention's output, in the feed-forward part, on attention's
    # probabilities, and any after the activation. Each names a Dropout, an Identity or a number.
    dropouts: tuple[str | None, ...]
    # "table" adds a row for each position, "rotary" turns q and k, "bias" is MPNet's, and
    # "disentangled" DeBERTa's.
    positions: str = "table"
    # Names the layer's kind of attention, by which transformers picks its mask and rotary angles.
    attention_type: str | None = None

    @property
    def interleaved(self) -> bool:
        """Whether one Linear has q, k and v, as in the first version of DeBERTa."""
        return INTERLEAVED in self.modules.values()

    def modules_in(self, path: str) -> list[str]:
        """Those of the block's `MODULES` whose weight is in the module at this path."""
        return [name for name in self.block.MODULES if self.modules[name] == path]


class Part(NamedTuple):
    """A Linear or a LayerNorm outside the layers. Its path omits the base model's name."""

    path: str
    is_norm: bool = False
    activation: str | None = None  # a name in transformers, or the config's key for one
    module: str | None = None  # the path of that activation, where it is a module
    projects: bool = False  # it exists only if the embeddings' width is not the layers'


_NORM, _CLASSIFIER = Part("embeddings.LayerNorm", is_norm=True), Part("classifier")
_POOLER = Part("pooler.dense", activation="tanh", module="pooler.activation")


@dataclass(frozen=True)
class Family:
    name: str  # with which its classes' names start
    base: str  # the base model's attribute under a head
    paths: Paths
    stack: str = "encoder.layer"  # from the base model
    layer: str = "{}Layer"  # its layers' class
    first_normed: int = 0  # the lowest layer that normalises its attention's input or output
    activation: str = "hidden_act"  # its key in the config
    eps: str | float = "layer_norm_eps"  # likewise, or its value
    words: str = "embeddings.word_embeddings"
    padding_id: str | int | None = None  # if positions start after it: its key, or its value
    has_types: bool = True
    embeddings: tuple[Part, ...] = (_NORM,)  # what the sum of the tables goes through
    final_norm: str | None = None
    pooler: Part | None = None  # which a base model may have
    classifier: tuple[Part, ...] = (_POOLER, _CLASSIFIER)
    tagger: tuple[Part, ...] = (_CLASSIFIER,)

    @property
    def positions(self) -> str:
        return self.paths.positions

    @property
    def layer_class(self) -> str:
        return self.layer.format(self.name)

    def has_class_of(self, layer: nn.Module) -> bool:
        """Whether the layer has this family's own class. A subclass may compute something else."""
        kind = getattr(layer, "stock_class", type(layer))
        return kind.__name__ == self.layer_class and kind.__module__.startswith("transformers.")


def setting(config: Any, key: Any) -> Any:
    """A table entry that may be a key of the config, or the value itself."""
    return getattr(config, key, key) if isinstance(key, str) else key


_BERT = Paths(
    PostNorm,
    modules={
        "query": "attention.self.query",
        "key": "attention.self.key",
        "value": "attention.self.value",
        "project": "attention.output.dense",
        "up": "intermediate.dense",
        "down": "output.dense",
        "attention_norm": "attention.output.LayerNorm",
        "output_norm": "output.LayerNorm",
    },
    activation="intermediate.intermediate_act_fn",
    dropouts=("attention.output.dropout", "output.dropout", "attention.self.dropout"),
)
_DISTILBERT = Paths(
    PostNorm,
    modules={
        "query": "attention.q_lin",
        "key": "attention.k_lin",
        "value": "attention.v_lin",
        "project": "attention.out_lin",
        "up": "ffn.lin1",
        "down": "ffn.lin2",
        "attention_norm": "sa_layer_norm",
        "output_norm": "output_layer_norm",
    },
    activation="ffn.activation",
    dropouts=(None, "ffn.dropout", "attention.dropout"),
)
_MODERNBERT = Paths(
    PreNorm,
    modules={
        "qkv": "attn.Wqkv",
        "project": "attn.Wo",
        "up": "mlp.Wi",
        "down": "mlp.Wo",
        "attention_norm": "attn_norm",
        "feed_forward_norm": "mlp_norm",
    },
    activation="mlp.act",
    dropouts=("attn.out_drop", "mlp.drop", "attn.attention_dropout"),
    positions="rotary",
    attention_type="attention_type",
)


def _post_norm(
    modules: str,
    activation: str,
    dropouts: tuple[str | None, ...],
    positions: str = "table",
    block: type[Block[Any, Any]] = PostNorm,
) -> Paths:
    """`modules` has the paths of the block's `MODULES`, in their order."""
    paths = dict(zip(block.MODULES, modules.split(), strict=True))
    return Paths(block, paths, activation, dropouts, positions)


_FEED_FORWARD = "intermediate.dense output.dense"
_MPNET = _post_norm(
    "attention.attn.q attention.attn.k attention.attn.v attention.attn.o "
    f"{_FEED_FORWARD} attention.LayerNorm output.LayerNorm",
    _BERT.activation,
    ("attention.dropout", "output.dropout", "attention.attn.dropout"),
    "bias",
)
_DEBERTA_V2 = _post_norm(
    "attention.self.query_proj attention.self.key_proj attention.self.value_proj "
    f"attention.output.dense {_FEED_FORWARD} attention.output.LayerNorm output.LayerNorm",
    _BERT.activation,
    _BERT.dropouts,
    "disentangled",
)
INTERLEAVED = "attention.self.in_proj"
"""DeBERTa's one Linear for q, k and v, which has the three rows of each head together."""
_DEBERTA = replace(
    _DEBERTA_V2, modules={**_DEBERTA_V2.modules, **dict.fromkeys(PostNorm.MODULES[:3], INTERLEAVED)}
)
_ALBERT = _post_norm(
    "attention.query attention.key attention.value attention.dense ffn ffn_output "
    "attention.LayerNorm full_layer_layer_norm",
    "activation",
    ("attention.output_dropout", None, "attention.attention_dropout"),
)
_ROTARY = (
    "self_attn.q_proj self_attn.k_proj self_attn.v_proj self_attn.o_proj {} "
    "post_attention_layernorm post_mlp_layernorm"
)
_ROTARY_DROPOUTS = "post_attention_dropout", "post_mlp_dropout", "self_attn.attention_dropout"
_GATED = _post_norm(
    _ROTARY.format("mlp.gate_proj mlp.up_proj mlp.down_proj"),
    "mlp.act_fn",
    _ROTARY_DROPOUTS,
    "rotary",
    GatedPostNorm,
)
_GTE = replace(_GATED, dropouts=(*_ROTARY_DROPOUTS, "mlp.dropout"))
_JINA = _post_norm(
    _ROTARY.format("mlp.fc1 mlp.fc2"), "mlp.activation_fn", _ROTARY_DROPOUTS, "rotary"
)

_TANH_HEAD = Part("classifier.dense", activation="tanh"), Part("classifier.out_proj")
_MODERNBERT_HEAD = (
    Part("head.dense", activation="classifier_activation", module="head.act"),
    Part("head.norm", is_norm=True),
    _CLASSIFIER,
)
_ALBERT_POOLER = Part("pooler", activation="tanh", module="pooler_activation")
_ROBERTA = Family(
    "Roberta", "roberta", _BERT, padding_id="pad_token_id", pooler=_POOLER, classifier=_TANH_HEAD
)
_DEBERTA_FAMILY = Family(
    "Deberta",
    "deberta",
    _DEBERTA,
    embeddings=(Part("embeddings.embed_proj", projects=True), _NORM),
    classifier=(Part("pooler.dense", activation="pooler_hidden_act"), _CLASSIFIER),
)
_NOMIC = Family("NomicBert", "nomic_bert", _GATED, "layers", pooler=_POOLER)

FAMILIES = {
    "bert": Family("Bert", "bert", _BERT, pooler=_POOLER),
    "roberta": _ROBERTA,
    "xlm-roberta": replace(_ROBERTA, name="XLMRoberta"),
    "camembert": replace(_ROBERTA, name="Camembert"),
    "electra": Family(
        "Electra",
        "electra",
        _BERT,
        embeddings=(_NORM, Part("embeddings_project", projects=True)),
        classifier=(
            Part("classifier.dense", activation="gelu", module="classifier.activation"),
            _TANH_HEAD[1],
        ),
    ),
    "distilbert": Family(
        "DistilBert",
        "distilbert",
        _DISTILBERT,
        "transformer.layer",
        "TransformerBlock",
        activation="activation",
        eps=1e-12,
        has_types=False,
        classifier=(Part("pre_classifier", activation="relu"), _CLASSIFIER),
    ),
    "modernbert": Family(
        "ModernBert",
        "model",
        _MODERNBERT,
        "layers",
        "{}EncoderLayer",
        first_normed=1,
        activation="hidden_activation",
        eps="norm_eps",
        words="embeddings.tok_embeddings",
        has_types=False,
        embeddings=(Part("embeddings.norm", is_norm=True),),
        final_norm="final_norm",
        classifier=_MODERNBERT_HEAD,
        tagger=_MODERNBERT_HEAD,
    ),
    "mpnet": replace(
        _ROBERTA,
        name="MPNet",
        base="mpnet",
        paths=_MPNET,
        padding_id=1,
        has_types=False,
    ),
    "deberta": _DEBERTA_FAMILY,
    "deberta-v2": replace(_DEBERTA_FAMILY, name="DebertaV2", paths=_DEBERTA_V2),
    "nomic_bert": _NOMIC,
    "gte": replace(_NOMIC, name="Gte", base="gte", paths=_GTE),
    "jina_embeddings_v3": replace(
        _NOMIC, name="JinaEmbeddingsV3", base="roberta", paths=_JINA, classifier=_TANH_HEAD
    ),
}
"""Those that take IM connections."""

ALBERT = Family(
    "Albert",
    "albert",
    _ALBERT,
    "encoder.albert_layer_groups",
    embeddings=(_NORM, Part("encoder.embedding_hidden_mapping_in")),
    pooler=_ALBERT_POOLER,
    classifier=(_ALBERT_POOLER, _CLASSIFIER),
)
SERVED = FAMILIES | {"albert": ALBERT}
"""ALBERT runs one layer many times, so no single use of it can be made a connection."""

IM_PREFIX = "im-"
"""An IM model's `model_type` is its family's with this in front."""


def supported_family(model_type: str, subject: str) -> str:
    name = model_type.removeprefix(IM_PREFIX)
    if name not in FAMILIES:
        raise ImkernError(
            f"{subject} has the model type {name!r}, which imkern does not support with IM "
            f"connections. It supports these encoders: {', '.join(FAMILIES)}."
        )
    return name


def served_family(config: Any) -> Family:
    """Raises `UnfusableError` if the config asks for anything that the kernels lack."""
    if (name := config.model_type.removeprefix(IM_PREFIX)) not in SERVED:
        raise UnfusableError(f"imkern has no kernels for the family {name!r}")
    if problem := obstacle(config):
        raise UnfusableError(problem)
    if getattr(config, "talking_head", False):
        raise UnfusableError("it has talking_head=True, which imkern's attention lacks")
    if config.num_attention_heads < 1:
        raise UnfusableError("it has no heads")
    width = config.hidden_size // config.num_attention_heads
    for key in "head_dim", "attention_head_size":
        if getattr(config, key, None) not in (None, width):
            raise UnfusableError(f"its {key} is not its width divided by its heads")
    return SERVED[name]


def obstacle(config: Any) -> str | None:
    """Why such a model can take no IM connections and no kernels, if its config says so."""
    for key in "is_decoder", "is_causal":
        if getattr(config, key, False):
            return (
                f"it is a decoder ({key}=True), and imkern's layers mix all of a sequence's "
                "tokens, which would leak the future"
            )
    family = SERVED[config.model_type.removeprefix(IM_PREFIX)]
    positions = getattr(config, "position_embedding_type", "absolute")
    if family.positions == "table" and positions != "absolute":
        return f"it has position_embedding_type={positions!r}, which imkern's attention lacks"
    return None


def position_limit(model: Any) -> int:
    """How many positions the model has. RoBERTa's start after its padding index."""
    config = model.config
    if family := SERVED.get(config.model_type.removeprefix(IM_PREFIX)):
        padding = setting(config, family.padding_id)
    else:
        table = getattr(getattr(model.base_model, "embeddings", None), "position_embeddings", None)
        padding = getattr(table, "padding_idx", None)
    positions = getattr(config, "max_position_embeddings", 0)
    return int(positions - (0 if padding is None else padding + 1) if positions > 0 else NO_LIMIT)


def check_model(model: object) -> None:
    # torch 2.11 cannot compile an import from transformers' lazy top module.
    from transformers.modeling_utils import PreTrainedModel

    if not isinstance(model, PreTrainedModel):
        raise TypeError(
            f"imkern needs a transformers model, such as BertModel, not a {type(model).__name__}. "
            "If yours wraps one, pass the model inside."
        )


def family_name(model: PreTrainedModel) -> str:
    check_model(model)
    return supported_family(model.config.model_type, type(model).__name__)


def encoder_layers(model: PreTrainedModel) -> Sequence[nn.Module]:
    """Of an ALBERT, each shared layer once."""
    stack: Any = model.base_model.get_submodule((family := family_of(model)).stack)
    if family is ALBERT:
        return [layer for group in stack for layer in group.albert_layers]
    return cast("Sequence[nn.Module]", stack)


def family_of(model: PreTrainedModel) -> Family:
    """Unlike `family_name`, it takes an ALBERT, whose layers can be fused but not connected."""
    check_model(model)
    return ALBERT if model.config.model_type == "albert" else FAMILIES[family_name(model)]


def placed(config: IMConfig, model: PreTrainedModel) -> IMConfig:
    """Returns the config, with a named third replaced by this model's layer numbers."""
    return config.placed(len(encoder_layers(model)), FAMILIES[family_name(model)].first_normed)
