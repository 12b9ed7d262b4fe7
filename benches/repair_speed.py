"""What an inner repair's parts take, in units of an eager training pass over the same rows.

python -m benches.repair_speed DATA > benches/results/MACHINE/repair-speed.json

The unit is a forward and a backward pass with every weight's gradient, on batches that are sorted
by length. BERT-base gets a head that is fitted to its remain rows, which are SST-2's.
DeBERTa is an NLI model, on MNLI. The QP has the Jacobians of a MiniLM's pooler.
"""

import argparse
import copy
import random
import sys
from functools import partial
from pathlib import Path
from statistics import median
from unittest.mock import patch

import torch
import transformers
from torch.nn.attention import SDPBackend, sdpa_kernel

import imkern
from benches.machine import show
from imkern.on_transformers.live import LiveClassifier
from imkern.on_transformers.loading import load_classifier
from imkern.runtime.data.rows import read_rows
from imkern.tools.bench.timing import seconds_of, take_turns, timed, timers
from imkern.tools.warp.linearise.head_edit import HeadInputs
from imkern.tools.warp.options import Options, read_requirements
from imkern.tools.warp.problem import Problem
from imkern.tools.warp.solve import box
from imkern.tools.warp.solve.metric import Metric
from imkern.tools.warp.solve.qp import solve_box
from imkern.tools.warp.solve.ranking import rank_layers
from imkern.tools.warp.structure import trace

BERT, DEBERTA = "google-bert/bert-base-uncased", "cross-encoder/nli-deberta-v3-xsmall"
MINILM, CONSTRAINTS = "sentence-transformers/all-MiniLM-L6-v2", 2500
MISTAKES, STREAM, RANKED, JACOBIANS = 16, 160, 100, 32


def sst2(data):
    """Its training rows, shuffled, with each text once."""
    rows = read_rows(data / "sst2/train.tsv", most=10**5)
    found = {" ".join(row.text[0].split()): row for row in rows}.values()
    shuffled = random.Random(0).sample([*found], len(found))
    return [{"text": row.text[0], "label": int(row.label.name)} for row in shuffled]


def texts_of(rows):
    return [tuple(row[key] for key in ("text", "text_pair") if key in row) for row in rows]


def bert(data, remain):
    rows = sst2(data)[: remain + STREAM]
    model = transformers.AutoModelForSequenceClassification.from_pretrained(BERT).eval()
    classifier = LiveClassifier(model, transformers.AutoTokenizer.from_pretrained(BERT))
    head = trace(classifier, classifier.encoder.tokens([("a",)])[0]).head
    encoder = classifier.changed(runner=HeadInputs(model, head)).frozen()
    decisions = [own for (own,) in classifier.decisions(texts_of(rows[:remain]))[0]]
    vectors = torch.from_numpy(encoder.read(decisions, model.config.hidden_size)).float()
    pooled, last = model.bert.pooler(vectors).detach(), model.classifier
    labels = torch.tensor([row["label"] for row in rows[:remain]])

    def loss():
        last.zero_grad()
        total = torch.nn.functional.cross_entropy(last(pooled), labels)
        (total := total + 1e-3 * last.weight.square().sum()).backward()
        return total

    torch.nn.init.zeros_(last.weight)
    torch.optim.LBFGS(last.parameters(), max_iter=200, line_search_fn="strong_wolfe").step(loss)
    return classifier, rows


def deberta(data, remain):
    classifier = LiveClassifier(*load_classifier(DEBERTA, "cpu"))
    rows = random.Random(0).sample(read_rows(data / "mnli/dev.tsv", most=10**6), remain + STREAM)
    return classifier, [
        {"text": row.text[0], "text_pair": row.text[1], "label": classifier.head.truth(row)[0]}
        for row in rows
    ]


def mistakes(classifier, rows):
    guesses = classifier.frozen().text_logits(texts_of(rows)).argmax(1)
    return [row for row, guess in zip(rows, guesses, strict=True) if guess != row["label"]]


def batches_of(classifier, rows):
    tokens = classifier.encoder.tokens(texts_of(rows))
    return [[tokens[i] for i in batch] for batch in classifier.batches(tokens)]


def tokens_in(batches):
    return sum(len(own.ids) for batch in batches for own in batch)


def eager_passes(classifier, batches):
    for batch in batches:
        classifier.forward(batch).logsumexp(1).sum().backward()
    classifier.model.zero_grad()


def jacobians(classifier, layer, remain):
    """vmap's time over ours. It starts from the tokens, and ours from the lower layers' cache."""
    options = Options(layer, metric="plain")
    rows = remain[:JACOBIANS]
    problem = Problem(classifier, read_requirements(classifier, rows, None, options), options)
    labels, rivals = problem.targets.labels, problem.gaps.argmin(1)
    model, name = classifier.model, f"{layer}.weight"
    frozen = {own: weight.detach() for own, weight in model.named_parameters()}
    tokens = [decision.longest for decision in problem.decisions]
    probe = torch.randn_like(frozen[name])
    signs = torch.eye(model.config.num_labels)[labels] - torch.eye(model.config.num_labels)[rivals]

    def gap(weight, inputs, sign):
        inputs = {key: values[None] for key, values in inputs.items()}
        if model.config.model_type == "bert":  # which would branch on a mask of two dimensions
            inputs["attention_mask"] = inputs["attention_mask"][:, None, None].bool()
        return (
            torch.func.functional_call(model, frozen | {name: weight}, (), inputs).logits[0] @ sign
        )

    def by_vmap():
        each, dots = torch.func.vmap(torch.func.grad(gap), (None, 0, 0)), torch.empty(len(tokens))
        for batch in classifier.batches(tokens, 0.5):
            with (
                classifier.padded([tokens[i] for i in batch]) as given,
                sdpa_kernel(SDPBackend.MATH),
            ):
                dots[batch] = each(frozen[name], given, signs[batch]).flatten(1) @ probe.flatten()
        return dots

    def ours():
        return problem.edit.factors(problem.targets.rows, labels, rivals)

    truth = by_vmap()
    assert (ours().dots(probe) - truth).norm() < 1e-3 * truth.norm()
    seconds = take_turns(timers({"imkern": ours, "vmap": by_vmap}), 7)
    return {"rows": len(tokens)} | {f"{own}_s": median(times) for own, times in seconds.items()}


def measure(classifier, rows, parts):
    remain, repair = rows[:-STREAM], mistakes(classifier, rows[-STREAM:])[:MISTAKES]
    layer = f"{classifier.model.base_model_prefix}.encoder.layer.6.intermediate.dense"
    few = remain[: RANKED - len(repair)]
    batches = batches_of(classifier, repair + few)
    eager_passes(classifier, [batches[0][:4]])
    unit = seconds_of(partial(eager_passes, classifier, batches))
    found = {"layer": layer, "repairs": len(repair), "remain": len(remain), "unit_s": unit}
    if "ranking" in parts:
        given = read_requirements(classifier, repair, few, Options())
        scores, seconds = timed(partial(rank_layers, classifier, given, Options()))
        found["ranking"] = {"seconds": seconds, "units": seconds / unit, "best": scores[:4]}
    if "repair" in parts:
        # The unit for all rows is scaled from that of the first hundred, by their tokens.
        whole = unit * tokens_in(batches_of(classifier, repair + remain)) / tokens_in(batches)
        given = copy.deepcopy(classifier.model), classifier.tokenizer, repair, remain
        result, seconds = timed(partial(imkern.repair, *given, layer=layer, max_cost=100))
        found["repair"] = {"seconds": seconds, "units": seconds / whole}
        found["repair"] |= {name: result.report[name] for name in ("status", "rounds")}
        found["repair"]["stages"] = result.report["seconds"]
    if "jacobians" in parts:
        found["jacobians"] = jacobians(classifier, layer, remain)
    print(found, file=sys.stderr)
    return found


def large_qp(data):
    """Gaps of random signs must all rise by 1. OSQP on the dense matrix is the baseline."""
    torch.manual_seed(0)
    model = transformers.AutoModelForSequenceClassification.from_pretrained(MINILM).eval()
    classifier = LiveClassifier(model, transformers.AutoTokenizer.from_pretrained(MINILM))
    rows = [
        row | {"label": random.Random(row["text"]).randrange(2)} for row in sst2(data)[:CONSTRAINTS]
    ]
    problem = Problem(classifier, read_requirements(classifier, rows, None, Options()), Options())
    targets = problem.targets
    factors = problem.edit.factors(targets.rows, targets.labels, 1 - targets.labels)
    gram = Metric.of(problem.edit.weight, None, [factors]).into(factors).gram().double()
    ones, found = torch.ones(len(gram)).double(), {"constraints": len(gram)}
    for name, most in ("imkern", box._MOST_FOR_OSQP), ("OSQP", len(gram)):
        with patch.object(box, "_MOST_FOR_OSQP", most):
            alpha, seconds = timed(partial(solve_box, gram, ones, 1e9 * ones, 0 * ones))
        unmet = float((ones - gram @ alpha).max())
        found[name] = {"seconds": seconds, "active": int(alpha.count_nonzero()), "unmet": unmet}
    print(found, file=sys.stderr)
    return found


if __name__ == "__main__":
    models, parts = (
        {"BERT-base": bert, "DeBERTa": deberta},
        ["ranking", "repair", "jacobians", "qp"],
    )
    add = (parser := argparse.ArgumentParser(description=__doc__)).add_argument
    add("data", type=Path, help="with sst2/train.tsv and mnli/dev.tsv")
    add("--models", nargs="*", choices=models, default=[*models])
    add("--parts", nargs="+", choices=parts, default=parts)
    add("--remain", type=int, default=400)
    args = parser.parse_args()
    found = {
        name: measure(*models[name](args.data, args.remain), args.parts) for name in args.models
    }
    show(models=found, qp=large_qp(args.data) if "qp" in args.parts else None)
