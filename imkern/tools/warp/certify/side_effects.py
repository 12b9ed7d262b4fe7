"""What a repair does to rows that it never saw."""

from collections import defaultdict
from collections.abc import Sequence

import torch
from torch import Tensor

from imkern.on_transformers.copies import shared_copy
from imkern.runtime.certificates.certificate import Record
from imkern.tools.statistics import mcnemar
from imkern.tools.warp.patch import Patch, write_weights
from imkern.tools.warp.problem import Problem, Unseen


def first_logits(problem: Problem, unseen: Unseen, earlier: Sequence[Patch]) -> Tensor | None:
    """Those of the model as it was before the `earlier` repairs. It resets the edit."""
    weights = {name: old for patch in reversed(earlier) for name, old in patch._before.items()}
    if not (weights and unseen.given):
        return None
    edit, classifier = problem.edit, problem.classifier
    if weights.keys() <= edit.weights.keys():
        edit.reset()
        edit.load([weights.get(name, own) for name, own in edit.weights.items()])
        return edit.logits(unseen.rows)
    write_weights(model := shared_copy(classifier.model, weights), weights)
    decisions = [edit.decisions[i] for i in unseen.rows.tolist()]
    return torch.from_numpy(classifier.on(model).decide(decisions))


def side_effects(problem: Problem, unseen: Unseen, after: Tensor, first: Tensor | None) -> Record:
    """`after` and `first` are logits. Confidence is the probability of a row's label."""
    found: Record = {"source": unseen.source, "left_out": unseen.left_out, "rows": 0}
    if not unseen.given:
        return found
    head, rows, labels = problem.classifier.head, unseen.given, unseen.labels
    logits = {"before": unseen.logits, "after": after, "first": first}
    guesses = {when: own.argmax(1) for when, own in logits.items() if own is not None}
    sure = {
        when: own.softmax(1).gather(1, labels[:, None])[:, 0]
        for when, own in (("before", unseen.logits), ("after", after))
    }
    right = {when: guess == labels for when, guess in guesses.items()}

    def scores(chosen: Sequence[int]) -> Record:
        return {"rows": len(chosen)} | {
            f"{name}_{when}": float(values[[*chosen]].double().mean())
            for name, each in (("accuracy", right), ("confidence", sure))
            for when, values in each.items()
        }

    def flips(chosen: list[int]) -> dict[str, int]:
        earlier = (when for when in right if when != "after")
        return {when: int((right[when] != right["after"])[chosen].sum()) for when in earlier}

    classes = defaultdict(list)
    for i in labels.argsort(stable=True).tolist():
        classes[head.name(rows[i].place, int(labels[i]))].append(i)
    broken = int((right["before"] & ~right["after"]).sum())
    fixed = int((right["after"] & ~right["before"]).sum())
    flipped = [
        {
            "where": rows[i].where,
            "text": list(rows[i].text),
            "label": head.name(rows[i].place, int(labels[i])),
            **{when: head.name(rows[i].place, int(guesses[when][i])) for when in sure},
        }
        for i in torch.nonzero(guesses["before"] != guesses["after"])[:, 0].tolist()
    ]
    found |= scores(range(len(rows))) | {
        "broken": broken,
        "fixed": fixed,
        "p": mcnemar(broken, fixed),
    }
    by_class = [{"label": name, "flips": flips(own)} | scores(own) for name, own in classes.items()]
    return found | {"classes": by_class, "flipped": flipped}
