"""What each way of repairing does to SST-2 dev and to held-out AdvGLUE rows.

python -m benches.repair_effects DATA > benches/results/repair-effects.json
"""

import argparse
import copy
import random
import sys
from pathlib import Path

import peft
import torch

from benches.machine import show
from benches.repair_rows import MODEL, REMAIN, Rows, labels
from imkern.runtime.predict.decisions import gaps
from imkern.tools.warp.options import Options
from imkern.tools.warp.problem import Problem
from imkern.tools.warp.solve.search import Search

WARPS = {
    "whitened": Options(remain_margin=0.3),
    "plain": Options(remain_margin=0.3, metric="plain"),
    "plain, rank 2": Options(remain_margin=0.3, metric="plain", rank=2),
}
FIRST_SEED = 100  # the metric's ridges were chosen on seeds below 10
STEPS, HALF_BATCH = 200, 16


def by_warp(rows, remain, splits):
    """One problem holds every error, so that the encoder runs once for all splits."""
    errors = [rows.attacked[i] for i in rows.wrong.nonzero()[:, 0]]
    problem = Problem(rows.classifier, [*errors, *remain], WARPS["whitened"])
    unseen = [*rows.requirements(rows.dev, "holdout"), *rows.attacked]
    places, _ = problem.edit.add(rows.decisions(unseen))

    def right():
        return (gaps(problem.edit.logits(places), labels(unseen)) > 0).split(len(rows.dev))

    for seed, (repair, _) in splits.items():
        problem.edit.reset()
        yield seed, "before", *right(), None
        wanted = set(rows.decisions(repair))
        repaired = torch.tensor([decision in wanted for decision in problem.decisions])
        targets = problem.targets.only(repaired | ~problem.targets.repair)
        for name, options in WARPS.items():
            problem.options = options
            solved = Search(problem).run(targets).solved
            yield seed, name, *right(), 0 if solved else None


def fine_tune(runner, repair, remain, rate=2e-5):
    """AdamW on equal parts of both lists of texts and labels, until the first has its margins."""

    def logits_and_labels(pairs):
        texts, wanted = zip(*pairs, strict=True)
        return runner.forward(runner.encoder.tokens(texts)), torch.tensor(wanted).to(
            runner.model.device
        )

    trained = [weight for weight in runner.model.parameters() if weight.requires_grad]
    optimizer, chooser = torch.optim.AdamW(trained, rate, fused=True), random.Random(0)
    for step in range(1, STEPS + 1):
        for part in repair, remain:
            batch = chooser.sample(part, min(HALF_BATCH, len(part)))
            torch.nn.functional.cross_entropy(*logits_and_labels(batch)).backward()
        optimizer.step()
        optimizer.zero_grad()
        with torch.no_grad():
            if step % 4 == 0 and gaps(*logits_and_labels(repair)).min() >= 1:
                break


def by_gradients(rows, repair, remain, lora):
    torch.manual_seed(0)
    model = copy.deepcopy(rows.classifier.model)
    if lora:
        peft.inject_adapter_in_model(peft.LoraConfig(r=8, target_modules="all-linear"), model)
    pairs = ([(row.text, row.label) for row in part] for part in (repair, remain))
    fine_tune(rows.classifier.on(model), *pairs, 5e-4 if lora else 2e-5)
    return model


def main():
    add = (arguments := argparse.ArgumentParser(description=__doc__)).add_argument
    add("data", type=Path, help="with sst2/train.tsv, sst2/dev.tsv and advglue/dev_ann.json")
    add("--model", default=MODEL)
    add("--draws", type=int, default=2, help="of the remain rows")
    add("--splits", type=int, default=5, help="of AdvGLUE, for each draw")
    add("--rivals", type=int, default=3, help="splits on which to fine-tune too")
    args = arguments.parse_args()
    rows, runs = Rows(args.data, args.model), []
    for draw in range(args.draws):
        remain, first = rows.remain(REMAIN, FIRST_SEED + draw), FIRST_SEED + draw * args.splits
        splits = {seed: rows.split(seed) for seed in range(first, first + args.splits)}
        found = list(by_warp(rows, remain, splits))
        for seed in list(splits)[: 0 if draw else args.rivals]:
            needed = rows.gaps(remain).clamp(max=0.3)
            for name in ("fine-tuning", "LoRA"):
                model = by_gradients(rows, splits[seed][0], remain, name == "LoRA")
                unseen = rows.requirements(rows.dev, "holdout"), rows.attacked
                unmet = (rows.gaps(remain, model) < needed).sum()
                unmet += (rows.gaps(splits[seed][0], model) < 1).sum()
                found.append((seed, name, *(rows.gaps(u, model) > 0 for u in unseen), int(unmet)))
        for seed, name, dev, attacked, unmet in found:
            repair, held = splits[seed]
            scores = {"dev": dev.double().mean(), "held_out": attacked[held].double().mean()}
            runs.append({"seed": seed, "method": name, "repairs": len(repair), "unmet": unmet})
            runs[-1] |= {score: float(value) for score, value in scores.items()}
            print(runs[-1], file=sys.stderr)
    show(model=Path(args.model).name, remain=REMAIN, runs=runs)


if __name__ == "__main__":
    main()
