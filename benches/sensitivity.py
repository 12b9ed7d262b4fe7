"""How far each setting solves its equation, and how much it amplifies rounding.

On pretrained weights in fp32. `drift` is the largest relative change of a text's last hidden state
when the embeddings change by one part in 1e7. `residual` is ‖r‖ after the steps over ‖r‖ before
them: the median and the largest over layers.
"""

import json
import statistics

import torch
from transformers import AutoModel, AutoTokenizer

import imkern
from imkern.runtime.data.rows import built_in_rows, first_texts
from imkern.tools.bench.cases import Workload, make_case

MODELS = ("google-bert/bert-base-uncased", "FacebookAI/roberta-base")
SETTINGS = ({}, {"lr": 0.1}, {"lr": 0.001}, {"solver": "gradient"}, {"solver": "anderson"})


def residual_ratio(layer, x, h):
    before, after = ((2 * at - x - layer(at)).norm() for at in (layer(x), h))
    return float(after / before)


@torch.no_grad()
def measure(model, ids, settings):
    torch.manual_seed(0)
    x = model.get_input_embeddings()(ids)
    imkern.apply(model, imkern.IMConfig(**{"solver": "polyak"} | settings))
    states = model(inputs_embeds=x, output_hidden_states=True).hidden_states
    nudged = model(inputs_embeds=x * (1 + 1e-7 * torch.randn_like(x)))[0]
    ratios = list(map(residual_ratio, imkern.remove(model).encoder.layer, states, states[1:]))
    drift = (nudged - states[-1]).norm(dim=(1, 2)) / nudged.norm(dim=(1, 2))
    return {"drift": float(drift.max()), "residual": [statistics.median(ratios), max(ratios)]}


def main():
    rows, texts = [], first_texts(built_in_rows(), None, 32)
    for name in MODELS:
        model, tokenizer = AutoModel.from_pretrained(name), AutoTokenizer.from_pretrained(name)
        for length in (16, 128):
            case = make_case(Workload(False, 1, length), tokenizer, texts, 512, model.device)
            for settings in SETTINGS:
                result = measure(model, case.batch["input_ids"], settings)
                rows.append({"model": name, "length": length, "settings": settings, **result})
    print(json.dumps({"format": 1, "rows": rows}, indent=1))


if __name__ == "__main__":
    main()
