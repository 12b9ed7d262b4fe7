"""WARP's published experiment, beside our repairs, fine-tuning and LoRA.

python -m benches.repair_published TASK DATA RECORD [--methods ...] [--halves ...]

AdvGLUE's dev set is cut in two by its original sentences. The mistakes in one half are repaired,
and the other half is held out. RECORD keeps the runs that it has, and they are not made again.
"""

import argparse
import copy
import json
import random
import time
from functools import partial
from itertools import product
from pathlib import Path

import peft
import torch

import imkern
from benches.machine import record, save
from imkern.on_torch.reference.warp import published_repair
from imkern.on_transformers.live import LiveClassifier
from imkern.on_transformers.loading import load_classifier
from imkern.runtime.data.columns import Columns
from imkern.runtime.data.rows import read_rows
from imkern.runtime.predict.decisions import gaps
from imkern.tools.warp.options import Options, read_requirements
from imkern.tools.warp.patch import write_weights
from imkern.tools.warp.problem import Problem
from imkern.tools.warp.solve.sensitivity import raise_sensitivity

MODELS = {
    "sst2": "distilbert/distilbert-base-uncased-finetuned-sst-2-english",
    "rte": "cross-encoder/nli-deberta-v3-xsmall",
}
RTE_LABELS = "entailment", "not_entailment"
LABELS = {n: i for own in (RTE_LABELS, ("negative", "positive"), "01") for i, n in enumerate(own)}
REMAIN, CANDIDATES = 800, {"sst2": 900, "rte": 1300}
HELD = 0.99  # the published form reaches its margin of 1 only in the limit
RATES = {"fine-tuning": (1e-4, 3e-5, 1e-5, 3e-6), "LoRA": (3e-3, 1e-3, 3e-4, 1e-4)}
STEPS, HALF_BATCH, CHECKED_EVERY = 200, 8, 4


def plain(text):
    return "".join(filter(str.isalnum, text.lower()))


def halves_of(attacked, seed=0):
    """Rows that share an original sentence stay together.

    So do those that have no original, which are all made from one template.
    """
    groups = []
    for row in attacked:
        sentences, rows = {*map(plain, row.original or ("",))}, [row]
        for other in [other for other in groups if other[0] & sentences]:
            groups.remove(other)
            sentences, rows = sentences | other[0], other[1] + rows
        groups.append((sentences, rows))
    halves = [], []
    for _, rows in random.Random(seed).sample(groups, len(groups)):
        min(halves, key=len).extend(rows)
    return halves


def labels_of(rows):
    return torch.tensor([LABELS[row.label.name] for row in rows])


def as_dicts(rows):
    return [
        dict(zip(("text", "text_pair"), row.text, strict=False), label=label)
        for row, label in zip(rows, labels_of(rows).tolist(), strict=True)
    ]


def logits_of(classifier, rows):
    return torch.from_numpy(classifier.text_logits([row.text for row in rows]))


def gaps_of(classifier, rows):
    return gaps(logits_of(classifier, rows), labels_of(rows))


@torch.no_grad()
def fit_to_rte(model, logits, labels):
    """Folds a logistic regression on an NLI model's three logits into its last Linear."""
    mix = torch.nn.Linear(3, 2, dtype=logits.dtype)
    torch.nn.init.zeros_(mix.weight), torch.nn.init.zeros_(mix.bias)

    def loss():
        mix.zero_grad()
        (total := torch.nn.functional.cross_entropy(mix(logits), labels)).backward()
        return total

    torch.optim.LBFGS(mix.parameters(), max_iter=100, line_search_fn="strong_wolfe").step(loss)
    old, model.classifier = model.classifier, torch.nn.Linear(model.classifier.in_features, 2)
    model.classifier.weight.copy_(mix.weight @ old.weight.double())
    model.classifier.bias.copy_(mix(old.bias.double()))
    model.num_labels, model.config.id2label = 2, dict(enumerate(RTE_LABELS))
    model.config.label2id = {name: i for i, name in enumerate(RTE_LABELS)}
    return mix(logits)


class Task:
    def __init__(self, name, data):
        train, dev, attacked = (
            read_rows(data / file, Columns(tasks=(name,)), most=10**5)
            for file in (f"{name}/train.tsv", f"{name}/dev.tsv", "advglue/dev_ann.json")
        )
        originals = {tuple(map(plain, row.original)) for row in attacked if row.original}
        self.clean = [row for row in dev if tuple(map(plain, row.text)) not in originals]
        self.halves = halves_of(attacked)
        model, tokenizer = load_classifier(MODELS[name], "cpu")
        train = random.Random(0).sample([*{r.text: r for r in train}.values()], CANDIDATES[name])
        logits = logits_of(LiveClassifier(model, tokenizer).frozen("bf16"), train)
        if name == "rte":
            logits = fit_to_rte(model, logits, labels_of(train))
        self.remain = [train[i] for i in (gaps(logits, labels_of(train)) > 0.3).nonzero()[:REMAIN]]
        assert len(self.remain) == REMAIN
        self.classifier = LiveClassifier(model, tokenizer)
        exact = self.classifier.frozen("fp32")
        self.mistakes = [
            [half[i] for i in (gaps_of(exact, half) <= 0).nonzero()] for half in self.halves
        ]

    def run(self, method, half, **settings):
        own, mistakes = (
            self.classifier.on(copy.deepcopy(self.classifier.model)),
            self.mistakes[half],
        )
        start = time.process_time()
        found = METHODS[method](own, mistakes, self.remain, **settings)
        found["seconds"] = time.process_time() - start
        exact, fast = own.frozen("fp32"), own.frozen("bf16")
        counts = {
            "held": gaps_of(exact, mistakes) >= HELD,
            "remain": gaps_of(fast, self.remain) > 0,
            "clean": gaps_of(fast, self.clean) > 0,
            "attacks": gaps_of(exact, self.halves[1 - half]) > 0,
        }
        found |= {name: [int(right.sum()), len(right)] for name, right in counts.items()}
        return {"method": method, "half": half} | settings | found


@torch.no_grad()
def as_published(classifier, mistakes, remain):
    """It is given the head's inputs from our encoder, so that a round runs only the head."""
    options = Options(remain_margin=0.3, metric="plain")
    given = read_requirements(classifier, as_dicts(mistakes), as_dicts(remain), options)
    problem = Problem(classifier, given, options)
    edit, targets, head = problem.edit, problem.targets, problem.structure.head
    raise_sensitivity(edit, targets)
    write_weights(classifier.model, edit.weights)
    first, last = map(classifier.model.get_submodule, (head.first, head.last))
    inputs = edit.inputs(targets.rows)[:, 0, 0]
    rounds = published_repair(
        lambda i: last(head.activation(first(inputs[i]))),
        first.weight,
        targets.labels.tolist(),
        int(targets.repair.sum()),
    )
    return {"rounds": rounds}


def by_imkern(classifier, mistakes, remain, layer=None):
    given = classifier.model, classifier.tokenizer, as_dicts(mistakes), as_dicts(remain)
    report = imkern.repair(*given, layer=layer).report
    return {
        "status": report["status"],
        "layer": report["options"]["layer"],
        "rounds": report["rounds"],
    }


def by_gradients(classifier, mistakes, remain, rate, lora=False):
    """AdamW on equal parts of both, on our fused layers, until the mistakes have their margin."""
    torch.manual_seed(0)
    model, chooser = classifier.model, random.Random(0)
    if lora:
        wrapped = peft.get_peft_model(model, peft.LoraConfig(r=8, target_modules="all-linear"))
    imkern.fuse(model, "cpu")

    def logits(rows):
        with torch.autocast("cpu", torch.bfloat16):
            return classifier.forward(classifier.encoder.tokens([row.text for row in rows])).float()

    trained = [weight for weight in model.parameters() if weight.requires_grad]
    optimizer, steps, least = torch.optim.AdamW(trained, rate, fused=True), 0, 0
    while steps < STEPS and least < 1.05:  # with room for bf16's rounding
        for _ in range(CHECKED_EVERY):
            batch = chooser.sample(mistakes, min(HALF_BATCH, len(mistakes)))
            batch += chooser.sample(remain, HALF_BATCH)
            torch.nn.functional.cross_entropy(logits(batch), labels_of(batch)).backward()
            optimizer.step()
            optimizer.zero_grad()
        with torch.no_grad():
            steps, least = steps + CHECKED_EVERY, gaps(logits(mistakes), labels_of(mistakes)).min()
    imkern.remove(model)
    if lora:
        wrapped.merge_and_unload()
    return {"steps": steps}


METHODS = {
    "before": lambda *_: {},
    "published": as_published,
    "head": by_imkern,
    "auto": partial(by_imkern, layer="auto"),
    "fine-tuning": by_gradients,
    "LoRA": partial(by_gradients, lora=True),
}


def settings_of(method, half, runs):
    """The first half tries every rate. The second takes the one that held most and cost least."""
    if method not in RATES:
        return [{}]
    if half == 0:
        return [{"rate": rate} for rate in RATES[method]]
    tried = [run for run in runs if (run["method"], run["half"]) == (method, 0)]
    best = max(tried, key=lambda run: (run["held"], run["clean"], run["attacks"]))
    return [{"rate": best["rate"]}]


if __name__ == "__main__":
    add = (parser := argparse.ArgumentParser(description=__doc__)).add_argument
    add("task", choices=MODELS)
    add("data", type=Path, help="with advglue/dev_ann.json, and the task's train.tsv and dev.tsv")
    add("record", type=Path)
    add("--methods", nargs="+", choices=METHODS, default=[*METHODS])
    add("--halves", nargs="+", type=int, choices=(0, 1), default=(0, 1))
    args = parser.parse_args()
    task = Task(args.task, args.data)
    runs = json.loads(args.record.read_text())["runs"] if args.record.exists() else []
    for half, method in product(args.halves, args.methods):
        for settings in settings_of(method, half, runs):
            wanted = {"method": method, "half": half} | settings
            if not any(wanted.items() <= run.items() for run in runs):
                runs.append(task.run(method, half, **settings))
                print(runs[-1], flush=True)
                save(args.record, record(model=MODELS[args.task], runs=runs))
