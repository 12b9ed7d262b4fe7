"""Training from CUDA graphs. Without a GPU, the `torch` back end and a stand-in replay them."""

import gc
import weakref

import pytest
import torch
from torch.utils.flop_counter import FlopCounterMode

import imkern
from imkern import IMConfig
from imkern.on_torch.autograd import memory
from imkern.on_torch.engine import capture, training
from tests.judging import GPU, assert_exact
from tests.support import batch_of, outputs_and_gradients, tiny_model

pytestmark = pytest.mark.filterwarnings("error:.*slower")
BACKEND, POLYAK = "triton" if GPU == "cuda" else "torch", IMConfig(solver="polyak", steps=1)
GAINS = training._gains_from_graphs


@pytest.fixture(autouse=True)
def _on_any_back_end(with_graphs, monkeypatch):
    monkeypatch.setattr(training, "_gains_from_graphs", lambda arguments: True)
    monkeypatch.setattr(training, "_REPLAYS", weakref.WeakValueDictionary())


def fused(family="bert", config=POLYAK, backend=BACKEND, recompute=None, **sizes):
    model = tiny_model(family, dropout=0.1, **sizes).to(GPU).train()
    if config is None:
        return imkern.fuse(model, backend)
    return imkern.apply(model, config, backend, recompute=recompute)


def graphs():
    return [graph for own in training._REPLAYS.values() for graph in own.graphs.values() if graph]


def both_ways(monkeypatch, steps):
    """The results of `steps()` agree from graphs and without them, under the same seed."""
    found = []
    for setting in "10":
        monkeypatch.setenv("IMKERN_TRAINING_GRAPHS", setting)
        torch.manual_seed(1)
        found.append([*steps()])
    for got, expected in zip(*found, strict=True):
        assert_exact(got, expected)
    return found[0]


def loss_of(model, batch):
    hidden = model(**{name: value.to(GPU) for name, value in batch.items()})[0]
    return (hidden.sin() * batch["attention_mask"][..., None].to(GPU)).sum()


def gradients(model):
    each = [weight.grad.flatten() for weight in model.parameters() if weight.grad is not None]
    return {"all": torch.cat(each)}


@pytest.mark.parametrize(
    ("family", "config", "recompute"),
    [
        ("bert", POLYAK, False),
        ("modernbert", POLYAK, True),
        ("bert", IMConfig(steps=2), True),
        ("deberta-v2", None, None),
    ],
)
def test_varying_lengths_replay_a_few_graphs_with_new_masks(family, config, recompute, monkeypatch):
    model = fused(family, config, recompute=recompute)
    batches = [batch_of(*lengths) for lengths in ((9, 3), (4, 5, 7), (20, 1, 9), (2,))]
    batches[1]["attention_mask"][2, 3] = 0

    def steps():
        for batch in *batches, batches[0]:
            model.zero_grad()
            (loss := loss_of(model, batch)).backward()
            yield gradients(model) | {"loss": loss}

    first, *_, again = both_ways(monkeypatch, steps)
    assert first["loss"] != again["loss"]
    # ModernBERT has two kinds of layer. On a CPU, DeBERTa's tables have a size for each length.
    kinds = {"modernbert": 2, "deberta-v2": 1 if GPU == "cuda" else 2}.get(family, 1)
    assert len(graphs()) == 2 * 2 * kinds  # for both passes and both buckets


def test_several_passes_may_be_alive_and_go_backward_twice_in_any_order(monkeypatch):
    model, batches = fused(recompute=False), [batch_of(5, 3), batch_of(2, 9), batch_of(20)]

    def steps():
        model.zero_grad()
        losses, found = [loss_of(model, batch) for batch in batches], []
        for number in 0, 2, 1, 0:  # the gradients accumulate
            losses[number].backward(retain_graph=True)
            found.append(gradients(model))
        return found

    both_ways(monkeypatch, steps)
    assert len(graphs()) == 4


@pytest.mark.filterwarnings("ignore:.*gradient_checkpointing_enable")
@pytest.mark.parametrize("reentrant", [False, True])
def test_checkpointing_frozen_weights_and_an_optimizer(reentrant, monkeypatch):
    batch, models = batch_of(5, 3), []

    def steps():
        models.append(model := fused(recompute=False))
        model.gradient_checkpointing_enable({"use_reentrant": reentrant})
        model.encoder.layer[0].attention.requires_grad_(False)
        optimizer, found = torch.optim.SGD(model.parameters(), 0.1), []
        for _ in range(3):
            optimizer.zero_grad()
            loss_of(model, batch).backward()
            optimizer.step()
            found.append(gradients(model))
        return found

    both_ways(monkeypatch, steps)
    assert len(graphs()) == 3  # the first layer's backward pass has its own


def test_an_adapter_with_dropout_under_frozen_weights(monkeypatch):
    peft = pytest.importorskip("peft")
    config = peft.LoraConfig(
        r=2, lora_dropout=0.3, target_modules=["query", "dense"], init_lora_weights=False
    )
    model, batch = peft.get_peft_model(fused(config=None), config).train(), batch_of(5, 3)

    def steps():
        for _ in range(2):
            model.zero_grad()
            loss_of(model, batch).backward()
            yield gradients(model)

    both_ways(monkeypatch, steps)
    assert len(graphs()) == 2


def test_tritons_kernels_replay_and_no_other_back_end_does(monkeypatch):
    pytest.importorskip("triton")
    monkeypatch.setattr(training, "_gains_from_graphs", GAINS)
    loss_of(plain := fused(config=None, backend="torch"), batch_of(3)).backward()
    assert not graphs()
    model = fused(config=None, backend="triton", layers=1, heads=1)
    batches = [batch_of(3, 2), batch_of(4)]
    torch.manual_seed(1)
    got = [outputs_and_gradients(model, batch) for batch in batches][-1]
    assert len(graphs()) == 2
    plain = imkern.fuse(imkern.remove(model), "torch")
    torch.manual_seed(1)
    assert_exact(got, [outputs_and_gradients(plain, batch) for batch in batches][-1])


def test_a_second_derivative_is_refused_and_a_tracer_sees_the_op():
    model, batch = fused(), batch_of(3)
    weight = model.encoder.layer[1].output.dense.weight
    (gradient,) = torch.autograd.grad(loss_of(model, batch), weight, create_graph=True)
    with pytest.raises(RuntimeError, match="differentiated once"):
        gradient.sum().backward()
    with FlopCounterMode(display=False):
        loss_of(model, batch_of(20)).backward()
    assert len(graphs()) == 1


@pytest.mark.parametrize("fault", ["capturing", "another result"])
def test_a_graph_that_fails_its_check_is_not_used(fault, monkeypatch):
    model, batch, record = fused(), batch_of(5, 3), capture.Recorder.record

    def spoilt(recorder, work):
        if fault == "capturing":
            return record(recorder, lambda: torch.ones(1, device=GPU).sum().item())
        record(recorder, work)
        return lambda: None

    monkeypatch.setattr(capture.Recorder, "record", spoilt)
    with pytest.warns(RuntimeWarning, match=f"no more CUDA graphs.*{fault}") as caught:
        both_ways(monkeypatch, lambda: [outputs_and_gradients(model, batch) for _ in range(2)])
    assert (len(caught), graphs()) == (1, [])


def test_a_call_that_is_large_for_the_card_runs_without_a_graph(monkeypatch):
    monkeypatch.setattr(memory, "budget", lambda device: 1000)
    loss_of(model := fused(), batch_of(3)).backward()
    assert training._REPLAYS
    assert not graphs()
    assert model.encoder.layer[0].output.dense.weight.grad.any()


def test_the_graphs_go_with_the_model():
    loss_of(model := fused(), batch_of(3)).backward()
    assert graphs()
    del model
    gc.collect()
    assert not training._REPLAYS
