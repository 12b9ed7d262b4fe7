"""Threads, child processes and memory. The scenes run in a process of their own."""

import gc
import multiprocessing
import os
import random
import sys
from concurrent.futures import ThreadPoolExecutor

import pytest
import torch

import imkern
from imkern import IMConfig
from imkern.on_torch.kernels import cpu
from imkern.tools.bench.meters import watch_memory
from tests.judging import run_python
from tests.support import batch_of, clone, outputs_and_gradients, tiny_model

CPU = torch.device("cpu")
pytestmark = pytest.mark.skipif(sys.platform != "linux", reason="reads /proc, and forks")


def im_model(steps=1, **sizes):
    torch.manual_seed(0)
    return imkern.apply(
        tiny_model(dtype=torch.float32, **sizes), IMConfig(solver="polyak", steps=steps), "cpu"
    )


def ten_thousand_calls():
    """By turns on live weights and on a snapshot."""
    torch.set_num_threads(1)
    model, draw = im_model(layers=1), random.Random(0).randint
    served = [imkern.optimize(model, frozen=frozen) for frozen in (False, True)]
    batches = [batch_of(*(draw(1, 40) for _ in range(draw(1, 4)))) for _ in range(200)]
    alone = [served[number % 2](**batch)[0] for number, batch in enumerate(batches)]

    def agrees(number):
        return torch.equal(served[number % 2](**batches[number % 200])[0], alone[number % 200])

    with ThreadPoolExecutor(4) as pool:
        assert all(pool.map(agrees, range(1000)))
        peak, objects = watch_memory(CPU), len(gc.get_objects())
        for _ in range(9):
            assert all(pool.map(agrees, range(1000)))
    assert peak() < 8 * 2**20  # the outputs alone would be 60 MB
    gc.collect()
    assert len(gc.get_objects()) < objects + 1000


def training_step():
    torch.set_num_threads(2)
    model, batch = im_model(hidden=96, inner=300), batch_of(150, 99)
    results = outputs_and_gradients(model, batch)
    results["frozen"] = imkern.optimize(model, frozen=True)(**batch)[0]
    return [
        results[n].tolist() for n in ("output", "frozen", "encoder.layer.0.output.dense.weight")
    ]


def children_compute_what_their_parent_does():
    expected = training_step()
    for method in ("fork", "spawn"):
        with multiprocessing.get_context(method).Pool(1) as pool:
            assert pool.apply_async(training_step).get(timeout=120) == expected
        assert training_step() == expected


def torch_sets_the_number_of_threads():
    z, counts = torch.empty(4096, 256), []
    for threads in (1, 5):
        torch.set_num_threads(threads)
        before = len(os.listdir("/proc/self/task"))
        cpu.gelu(z)
        counts.append(len(os.listdir("/proc/self/task")) - before)
    assert counts == [0, 4]


def training_memory_is_linear_in_length():
    torch.set_num_threads(1)
    model = im_model(layers=1, hidden=64, inner=128, heads=1)
    layer, peaks = model.encoder.layer[0], []
    for length in (1024, 1024, 4096):
        x = torch.randn(1, length, 64, requires_grad=True)
        peak = watch_memory(CPU)
        layer(x).sum().backward()
        peaks.append(peak())
    assert peaks[2] < 5 * peaks[1]  # one matrix of scores would be 64 MB, and grow 16-fold


def modernberts_memory_is_linear_up_to_8192_tokens():
    sizes = {"hidden": 16, "inner": 16, "heads": 1, "max_position_embeddings": 8192}
    stock = tiny_model("modernbert", dtype=torch.float32, local_attention=128, **sizes)
    del stock.layers[0]  # the global layer's arithmetic is BERT's, and takes long
    model, peaks = imkern.apply(clone(stock), IMConfig(solver="polyak", steps=1)), []
    served = [imkern.optimize(stock, frozen=frozen) for frozen in (False, True)]
    for length in (2048, 2048, 8192):
        batch, peak = batch_of(length, length - 1), watch_memory(CPU)
        outputs_and_gradients(model, batch)
        torch.testing.assert_close(*(fast(**batch)[0] for fast in served))
        peaks.append(peak())
    assert peaks[2] < 5 * peaks[1]  # the mask of local attention alone would be 128 MB


SCENES = [
    torch_sets_the_number_of_threads,  # first, while there are none
    training_memory_is_linear_in_length,
    modernberts_memory_is_linear_up_to_8192_tokens,
    ten_thousand_calls,
    children_compute_what_their_parent_does,
]


def test_in_a_new_process():
    script = f"from {__name__} import SCENES; [scene() for scene in SCENES]; print('finished')"
    # Above this size the allocator returns memory at once, so resident memory is memory in use.
    output = run_python("-c", script, MALLOC_MMAP_THRESHOLD_="65536", OMP_NUM_THREADS="1")
    assert output == "finished\n"
