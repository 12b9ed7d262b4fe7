"""Small models, and ways to run them."""

import copy
import json
import random

import torch
import transformers
from transformers.models.modernbert import modeling_modernbert

from imkern.cli import main
from imkern.on_torch.reference import eager_connections
from imkern.runtime.folders.families import SERVED, encoder_layers
from tests.portable import plain_products

# BERT's near copies and ModernBERT. tests/solvers/test_other_families.py trains the others.
FUSED_FAMILIES = [
    "bert",
    "roberta",
    "xlm-roberta",
    "camembert",
    "electra",
    "distilbert",
    "modernbert",
]
SERVED_FAMILIES = [name for name in SERVED if name in transformers.CONFIG_MAPPING]
BLOCK_FAMILIES = ["bert", "modernbert"]  # one for each block


def _rotate(q, k, cos, sin, unsqueeze_dim=1, rounding=modeling_modernbert.apply_rotary_pos_emb):
    """transformers rounds q and k to fp32 as it turns them, which would spoil an fp64 truth."""
    if q.dtype != torch.float64:
        return rounding(q, k, cos, sin, unsqueeze_dim)
    cos, sin = cos.unsqueeze(unsqueeze_dim), sin.unsqueeze(unsqueeze_dim)
    return tuple(x * cos + modeling_modernbert.rotate_half(x) * sin for x in (q, k))


modeling_modernbert.apply_rotary_pos_emb = _rotate


def tiny_model(family="bert", head="AutoModel", dtype=torch.float64, dropout=0.0, **sizes):
    """Random weights, large enough that every nonlinearity bends. In eval mode."""
    sizes = {"hidden": 24, "heads": 2, "layers": 2, "inner": 40} | sizes
    fields = {
        "vocab_size": 50,
        "max_position_embeddings": 160,
        "hidden_size": sizes.pop("hidden"),
        "num_attention_heads": sizes.pop("heads"),
        "num_hidden_layers": sizes.pop("layers"),
    }
    names = ("intermediate_size", "hidden_dropout_prob", "attention_probs_dropout_prob")
    if family == "distilbert":
        names = ("hidden_dim", "dropout", "attention_dropout")
    if family == "modernbert":
        names = ("intermediate_size", "mlp_dropout", "attention_dropout")
        fields |= dict.fromkeys(("bos_token_id", "cls_token_id"), 2)
        fields |= dict.fromkeys(("eos_token_id", "sep_token_id"), 3)
        sizes = {"pad_token_id": 0, "local_attention": 4, "global_attn_every_n_layers": 2} | sizes
    fields |= dict(zip(names, (sizes.pop("inner"), dropout, dropout), strict=True))
    if family.startswith("deberta"):
        fields |= {"relative_attention": True, "pos_att_type": ["c2p", "p2c"]}
        fields["pooler_hidden_size"] = fields["hidden_size"]
    if family == "albert":
        fields["embedding_size"] = 8
    config = transformers.AutoConfig.for_model(family, **fields | sizes)
    model = getattr(transformers, head).from_config(config)
    with torch.no_grad():
        for name, weight in model.named_parameters():
            scale = weight.shape[-1] ** -0.5 if weight.dim() == 2 else 0.2
            gain = "norm.weight" in name.lower()
            weight.copy_(torch.randn_like(weight) * scale + gain)
    return model.to(dtype).eval()


WORDS = """a the film . good fine decent bad poor story actor music scene ending plot camera light
sound city river night morning house garden train letter friend window road market winter summer
table paper voice crowd dance dream doctor island bridge forest kitchen mirror ticket
""".split()  # noqa: SIM905


def tiny_layer(family="bert", **options):
    """A model of one layer. ModernBERT's is like its later ones: local, with both norms."""
    if family != "modernbert":
        return tiny_model(family, layers=1, **options)
    model = tiny_model(family, layers=2, **options)
    del model.layers[0]
    return model


def tiny_tokenizer():
    words = ["[PAD]", "[UNK]", "[CLS]", "[SEP]", "[MASK]", *WORDS]
    return transformers.BertTokenizer({word: i for i, word in enumerate(words)})


def tiny_classifier(family="bert", labels=2, dtype=torch.float32, **sizes):
    head = "AutoModelForSequenceClassification"
    return tiny_model(family, head, dtype, num_labels=labels, **sizes)


def sentences(count, seed=0, longest=9):
    """All different."""
    chooser, found = random.Random(seed), {}
    while len(found) < count:
        found[" ".join(chooser.choices(WORDS[9:], k=chooser.randint(4, longest)))] = None
    return list(found)


def write_rows(path, rows):
    path.write_text("".join(json.dumps(row) + "\n" for row in rows))
    return str(path)


def command(capsys, *words):
    """The exit status, the output and the messages of `imkern WORDS`."""
    capsys.readouterr()
    status = main([str(word) for word in words])
    return status, *capsys.readouterr()


def save(model, folder):
    tiny_tokenizer().save_pretrained(folder)
    model.save_pretrained(folder)
    return str(folder)


def batch_of(*lengths):
    mask = (torch.arange(max(lengths)) < torch.tensor(lengths)[:, None]).long()
    return {"input_ids": torch.randint(3, 50, mask.shape), "attention_mask": mask}


def outputs_and_gradients(model, batch):
    """The first output, and the gradients of a fixed projection of it."""
    model.zero_grad()
    batch = {name: value.to(model.device) for name, value in batch.items()}
    output = model(**batch)[0]
    if output.shape[:2] == batch["attention_mask"].shape and output.dim() == 3:
        output = output[batch["attention_mask"].bool()]
    probe = torch.randn(output.shape, generator=torch.Generator().manual_seed(1))
    (output * probe.bfloat16().to(output)).sum().backward()
    grads = {n: p.grad for n, p in model.named_parameters() if p.grad is not None}
    # A key's bias shifts a whole row of scores, so its true gradient is 0 and has no relative
    # error. It is judged together with the query's.
    for name in [n for n in grads if n.endswith(("key.bias", "k_lin.bias", ".k.bias"))]:
        query = name.replace("key.", "query.").replace("k_lin.", "q_lin.").replace(".k.", ".q.")
        grads[query] = torch.cat([grads[query], grads.pop(name)])
    return {"output": output.detach(), **grads}


def reference(model, batch, config):
    """`outputs_and_gradients` of a stock model under the eager definition."""
    mask = batch["attention_mask"].to(model.device)
    with eager_connections(encoder_layers(model), mask, config), plain_products(model):
        return outputs_and_gradients(model, batch)


def clone(model, *to):
    return copy.deepcopy(model).to(*to) if to else copy.deepcopy(model)
