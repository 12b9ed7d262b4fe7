"""A frozen model on the CPU: with no torch, from a mapped file, and across a fork."""

import mmap
import os
import pickle
import threading

import numpy
import pytest
import torch
from transformers.models.deberta_v2.modeling_deberta_v2 import make_log_bucket_position
from transformers.models.mpnet.modeling_mpnet import MPNetEncoder

import imkern
from imkern import IMConfig
from imkern.on_transformers.modules import read_spec
from imkern.runtime.arrays import DType, as_numpy, as_tensor, cast
from imkern.runtime.caching import cached_property
from imkern.runtime.compiled import snapshots
from imkern.runtime.compiled.processor import best
from imkern.runtime.engine.frozen import Engine
from imkern.runtime.engine.request import Request
from imkern.runtime.engine.spec import mapped
from imkern.runtime.folders import positions
from imkern.runtime.folders.families import SERVED
from tests.judging import run_python
from tests.support import tiny_classifier

pytestmark = pytest.mark.filterwarnings("ignore:imkern has no .* instructions")
REQUEST = Request(numpy.array([0, 9, 9, 14]), numpy.arange(14) + 3)


def test_every_family_gives_the_same_bits_with_torch_blocked(tmp_path):
    models = [tiny_classifier(family) for family in SERVED]
    models += [tiny_classifier(dtype=dtype) for dtype in (torch.bfloat16, torch.float16)]
    models += [
        imkern.apply(tiny_classifier(), IMConfig(solver=name)) for name in ("polyak", "anderson")
    ]
    cases = [
        (mapped(spec, torch.Tensor, as_numpy), name, Engine(spec, "cpu", name)(REQUEST)[0])
        for spec, _ in map(read_spec, models)
        for name in (None, "int8")
    ]
    (tmp_path / "cases").write_bytes(pickle.dumps((REQUEST, cases)))
    script = f"""if True:
        import pickle, sys
        sys.modules["torch"] = sys.modules["transformers"] = None
        import imkern.runtime.folders.specs
        from imkern.runtime.engine.frozen import Engine, instructions
        from imkern.runtime.backends import default_device
        request, cases = pickle.load(open({str(tmp_path / "cases")!r}, "rb"))
        for spec, precision, expected in cases:
            assert (Engine(spec, default_device(), precision)(request)[0] == expected).all()
        print(instructions("fp32", "auto", "cpu", "bert"))
    """
    assert run_python("-c", script) == f"{best('fp32')} (arithmetic 7)\n"


@pytest.mark.parametrize("writable", [True, False], ids=["", "with no temporary folder"])
@pytest.mark.parametrize("dtype", [torch.float32, torch.bfloat16], ids=str)
def test_a_file_may_be_unaligned_and_then_overwritten(tmp_path, monkeypatch, dtype, writable):
    monkeypatch.setattr(snapshots, "_PIECE", 500)
    monkeypatch.setattr("tempfile.tempdir", str(tmp_path if writable else tmp_path / "absent"))
    spec = read_spec(tiny_classifier("deberta-v2", dtype=dtype))[0]
    (path := tmp_path / "weights").write_bytes(bytes(2**20))
    with path.open("r+b", buffering=0) as file:
        pages = mmap.mmap(file.fileno(), 0, access=mmap.ACCESS_READ)

        def stored(tensor):
            array, start = as_numpy(tensor), file.seek(file.tell() | 1)
            file.write(array.tobytes())
            return numpy.frombuffer(pages, array.dtype, array.size, start).reshape(array.shape)

        engine = Engine(mapped(spec, torch.Tensor, stored), "cpu", "int8")
        file.truncate(0)
    pages.close()  # which raises while any array still lies in it
    assert (engine(REQUEST)[0] == Engine(spec, "cpu", "int8")(REQUEST)[0]).all()


def test_a_cast_rounds_as_torch_does():
    values = torch.cat(
        [torch.randn(999), torch.tensor([1 + 2**-8, 1 + 3 * 2**-8, torch.nan, 3.4e38])]
    )
    narrow = cast(values.numpy(), DType.BFLOAT16)
    for got, dtype in (narrow, torch.bfloat16), (cast(narrow, DType.FLOAT32), torch.float32):
        expected = values.bfloat16().to(dtype)
        torch.testing.assert_close(as_tensor(got), expected, rtol=0, atol=0, equal_nan=True)


def test_the_buckets_are_those_of_transformers():
    expected = MPNetEncoder.relative_position_bucket(-torch.arange(-128, 129))
    assert positions._mpnet_buckets().tolist() == expected.tolist()
    for count, farthest in (256, 512), (256, 1024), (128, 512), (32, 129), (8, 160), (512, 4096):
        distances = torch.arange(-2 * farthest, 2 * farthest + 1)
        expected = make_log_bucket_position(distances, count, farthest).long() + count
        got = positions._deberta_buckets(count, farthest)
        assert got.tolist() == expected.clamp(0, 2 * count - 1).tolist()


@pytest.mark.filterwarnings("ignore:.*fork")
def test_a_child_computes_a_property_that_another_thread_was_computing():
    started, finish = threading.Event(), threading.Event()

    class Slow:
        @cached_property
        def value(self):
            started.set()
            return finish.wait()

    (thread := threading.Thread(target=lambda: Slow().value)).start()
    started.wait()
    if not (child := os.fork()):
        finish = threading.Event()
        finish.set()
        threading.Timer(20, os._exit, [1]).start()
        os._exit(not Slow().value)
    finish.set()
    thread.join()
    assert os.waitpid(child, 0)[1] == 0


def test_children_answer_that_are_forked_while_another_thread_predicts(tmp_path):
    spec = read_spec(tiny_classifier(hidden=96, inner=300))[0]
    (tmp_path / "spec").write_bytes(pickle.dumps(mapped(spec, torch.Tensor, as_numpy)))
    script = f"""if True:
        import numpy, os, pickle, signal, threading
        from imkern.runtime.engine.frozen import Engine
        from imkern.runtime.engine.request import Request
        engine = Engine(pickle.load(open({str(tmp_path / "spec")!r}, "rb")), "cpu")
        request = Request(numpy.array([0, 150, 300]), numpy.arange(300) % 50)
        expected, finished = engine(request)[0], threading.Event()
        def predict():
            while not finished.is_set():
                engine(request)
        threading.Thread(target=predict).start()
        for _ in range(10):
            if not (child := os.fork()):
                signal.alarm(30)
                engine(request, with_head=False)  # which plans anew
                os._exit(int((engine(request)[0] != expected).any()))
            print(os.waitpid(child, 0)[1], (engine(request)[0] == expected).all(), flush=True)
        finished.set()
    """
    assert run_python("-c", script, OMP_NUM_THREADS="2") == "0 True\n" * 10
