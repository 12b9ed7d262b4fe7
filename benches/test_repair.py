"""A repair's time and memory, each beside its baseline.

pytest benches/test_repair.py --data DATA --benchmark-json=repair.json
"""

import copy
import statistics
from contextlib import nullcontext
from functools import partial

import pytest
import torch
from torch.nn.attention import SDPBackend, sdpa_kernel

import imkern
from benches.machine import DEVICE
from benches.repair_rows import MODEL, REMAIN, Rows, dicts, labels
from imkern.reference.warp import gap_jacobian, published_repair
from imkern.tasks.bench.meters import timed, watch_memory
from imkern.warp.job import Job, Options
from imkern.warp.solve.search import search

SEED, JACOBIANS = 100, 128
INNER = "distilbert.transformer.layer.4.ffn.lin1"


@pytest.fixture(scope="module")
def rows(data):
    return Rows(data, MODEL)


@pytest.fixture
def repair(rows, benchmark):
    found = rows.split(SEED)[0]
    benchmark.extra_info.update(model=MODEL, repairs=len(found))
    return found


@pytest.fixture
def remain(rows):
    return rows.remain(REMAIN, SEED)


def tokens_of(job):
    return [decision.longest for decision in job.decisions]


def test_solve(rows, repair, remain, race):
    """Both start from the head's inputs."""
    job = Job(rows.classifier, repair + remain, Options())
    job.start()
    job.metric(job.problem)
    model, head, inputs = copy.deepcopy(rows.classifier.model), job.structure.head, []
    with model.get_submodule(head.entry).register_forward_pre_hook(
        lambda _, x: inputs.extend(x[0])
    ):
        order = [i for batch in rows.classifier.batches(tokens_of(job)) for i in batch]
        rows.classifier.on(model).logits(tokens_of(job))
    inputs = dict(zip(order, inputs, strict=True))
    weight, problem = model.get_submodule(job.layer).weight, job.problem
    given = weight, problem.labels.tolist(), int(problem.repair.sum())

    def published():
        assert published_repair(lambda i: head.logits(model, inputs[i]), *given)

    def ours():
        assert search(job, problem).solved

    race(ours, {"published": published}, 1)


def repair_once(rows, repair, remain, **options):
    model, tokenizer = rows.classifier.model, rows.classifier.tokenizer
    result = imkern.repair(model, tokenizer, dicts(repair), dicts(remain), **options)
    assert result.success, str(result)
    result.patch.revert(model)
    return result.report


def test_whole(rows, repair, remain, race, benchmark):
    """The forward pass is the stock model's, with SDPA, on batches sorted by length."""
    phases, forward = [], partial(rows.gaps, repair + remain)
    race(lambda: phases.append(repair_once(rows, repair, remain)), {"forward": forward}, 3)
    benchmark.extra_info["phases_s"] = {
        name: statistics.median(one["seconds"][name] for one in phases)
        for name in phases[0]["seconds"]
    }


def test_jacobians(rows, repair, remain, race, benchmark):
    """The rivals start from the tokens. Ours need `cache_s` once, and their own time each round."""
    requirements = (repair[: JACOBIANS // 4] + remain)[:JACOBIANS]
    job = Job(rows.classifier, requirements, Options(INNER))
    model = copy.deepcopy(rows.classifier.model).requires_grad_(False)
    runner, name = rows.classifier.on(model), f"{INNER}.weight"
    weight = model.get_parameter(name).requires_grad_()
    truth = labels([same[0] for same in job.groups])
    probe = torch.randn_like(weight)

    def ours():
        return job.submodel.factors(torch.arange(len(truth)), truth, 1 - truth)

    def by_rows():
        for tokens, label in zip(tokens_of(job), truth.tolist(), strict=True):
            yield gap_jacobian(runner.forward([tokens])[0], label, weight)

    def gap(w, ids, mask, sign):
        inputs = {"input_ids": ids[None], "attention_mask": mask[None, None, None].bool()}
        logits = torch.func.functional_call(model, {name: w}, (), inputs).logits[0]
        return sign * (logits[1] - logits[0])

    def by_vmap():
        each = torch.func.vmap(torch.func.grad(gap), (None, 0, 0, 0))
        for batch in runner.batches(tokens_of(job), 0.5):
            inputs = runner.collate([tokens_of(job)[i] for i in batch])
            signs = (2 * truth[batch] - 1).to(weight)
            with sdpa_kernel(SDPBackend.MATH) if weight.is_cpu else nullcontext():
                yield (
                    batch,
                    each(weight.detach(), inputs["input_ids"], inputs["attention_mask"], signs),
                )

    cache = timed(job.start, DEVICE)[1]
    dots = {"rows": torch.stack([(one * probe).sum() for one in by_rows()])}
    dots["vmap"] = torch.empty_like(dots["rows"])
    for batch, found in by_vmap():
        dots["vmap"][batch] = (found * probe).sum((1, 2))
    got = ours().dots(probe)
    apart = {name: float((got - value).norm() / value.norm()) for name, value in dots.items()}
    assert max(apart.values()) < 1e-3
    benchmark.extra_info.update(layer=INNER, rows=len(truth), cache_s=cache, difference=apart)
    rivals = {"per-row autograd": lambda: sum(1 for _ in by_rows()), "vmap": lambda: all(by_vmap())}
    race(ours, rivals, 3)


@pytest.mark.parametrize("layer", [None, INNER], ids=["head", "inner"])
def test_scale(rows, repair, remain, race, benchmark, layer):
    """Memory is the peak above the loaded model."""
    peaks = benchmark.extra_info["peak_bytes"] = {}

    def with_rows(more):
        peak = watch_memory(DEVICE)
        repair_once(rows, repair, more, layer=layer, holdout=False)
        peaks[len(more)] = peak()

    tenfold = rows.remain(10 * REMAIN, SEED)
    race(partial(with_rows, tenfold), {"a tenth of the rows": partial(with_rows, remain)}, 1)
