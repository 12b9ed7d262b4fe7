"""A repair's solve and its Jacobians, each beside its baseline.

pytest benches/test_repair.py --data DATA --record=repair.json
"""

import copy
from contextlib import nullcontext

import pytest
import torch
from torch.nn.attention import SDPBackend, sdpa_kernel

from benches.machine import DEVICE
from benches.repair_rows import INNER, MODEL, REMAIN, Rows, labels
from imkern.on_torch.reference.warp import gap_jacobian, published_repair
from imkern.tools.bench.timing import seconds_of
from imkern.tools.warp.options import Options
from imkern.tools.warp.problem import Problem, edit_of
from imkern.tools.warp.solve.search import Search

SEED, JACOBIANS = 100, 128


@pytest.fixture(scope="module")
def rows(data):
    return Rows(data, MODEL)


@pytest.fixture
def repair(rows, case):
    found = rows.split(SEED)[0]
    case.update(model=MODEL, repairs=len(found))
    return found


@pytest.fixture
def remain(rows):
    return rows.remain(REMAIN, SEED)


def tokens_of(problem):
    return [decision.longest for decision in problem.decisions]


def test_solve(rows, repair, remain, race):
    """Both start from the head's inputs."""
    problem = Problem(rows.classifier, repair + remain, Options(remain_margin=0.3))
    model, head = copy.deepcopy(rows.classifier.model), problem.structure.head
    inputs = problem.edit.inputs(problem.targets.rows)[:, 0, 0]
    weight, targets = model.get_submodule(problem.layer).weight, problem.targets
    given = weight, targets.labels.tolist(), int(targets.repair.sum())
    first, last = map(model.get_submodule, (head.first, head.last))

    def published():
        assert published_repair(lambda i: last(head.activation(first(inputs[i]))), *given)

    def ours():
        assert Search(problem).run(targets).solved

    race(ours, {"published": published}, 1)


def test_jacobians(rows, repair, remain, race, case):
    """The rivals start from the tokens. Ours need `cache_s` once, and their own time each round."""
    requirements = (repair[: JACOBIANS // 4] + remain)[:JACOBIANS]
    problem = Problem(rows.classifier, requirements, Options(INNER))
    model = copy.deepcopy(rows.classifier.model).requires_grad_(False)
    runner, name = rows.classifier.on(model), f"{INNER}.weight"
    weight = model.get_parameter(name).requires_grad_()
    truth = labels([same[0] for same in problem.groups])
    probe = torch.randn_like(weight)

    def ours():
        return problem.edit.factors(torch.arange(len(truth)), truth, 1 - truth)

    def by_rows():
        for tokens, label in zip(tokens_of(problem), truth.tolist(), strict=True):
            yield gap_jacobian(runner.forward([tokens])[0], label, weight)

    def gap(w, ids, mask, sign):
        inputs = {"input_ids": ids[None], "attention_mask": mask[None, None, None].bool()}
        logits = torch.func.functional_call(model, {name: w}, (), inputs).logits[0]
        return sign * (logits[1] - logits[0])

    def by_vmap():
        each = torch.func.vmap(torch.func.grad(gap), (None, 0, 0, 0))
        for batch in runner.batches(tokens_of(problem), 0.5):
            with runner.padded([tokens_of(problem)[i] for i in batch]) as inputs:
                signs = (2 * truth[batch] - 1).to(weight)
            with sdpa_kernel(SDPBackend.MATH) if weight.is_cpu else nullcontext():
                yield (
                    batch,
                    each(weight.detach(), inputs["input_ids"], inputs["attention_mask"], signs),
                )

    empty = edit_of(rows.classifier, problem.structure, INNER, "auto")
    cache = seconds_of(lambda: empty.add(problem.decisions), DEVICE)
    dots = {"rows": torch.stack([(jacobian * probe).sum() for jacobian in by_rows()])}
    dots["vmap"] = torch.empty_like(dots["rows"])
    for batch, found in by_vmap():
        dots["vmap"][batch] = (found * probe).sum((1, 2))
    got = ours().dots(probe)
    apart = {name: float((got - value).norm() / value.norm()) for name, value in dots.items()}
    assert max(apart.values()) < 1e-3
    case.update(layer=INNER, rows=len(truth), cache_s=cache, difference=apart)
    rivals = {"per-row autograd": lambda: sum(1 for _ in by_rows()), "vmap": lambda: all(by_vmap())}
    race(ours, rivals, 3)
