"""Repairs and certificates on a GPU. Without one, the `torch` back end stands in for it."""

import shutil
import threading

import pytest
import torch
from torch.utils._python_dispatch import TorchDispatchMode

import imkern
from imkern.on_torch.engine import frozen
from imkern.on_torch.kernels import device_cache
from imkern.on_torch.kernels.ieee import ieee_products
from imkern.runtime import backends
from imkern.runtime.certificates.stored import published
from imkern.runtime.predict import sixteen_bits
from imkern.runtime.storage.evidence import evidence_of
from imkern.tools.warp.certify.verify import verify
from tests.judging import GPU
from tests.support import tiny_classifier
from tests.warp.cases import TOKENIZER, problem

BACKEND, CUBLAS = "auto" if GPU == "cuda" else "torch", torch.backends.cuda.matmul


@pytest.fixture
def tf32():
    before = CUBLAS.fp32_precision, torch.backends.mkldnn.matmul.fp32_precision
    torch.set_float32_matmul_precision("high")
    yield
    torch.set_float32_matmul_precision("highest")
    CUBLAS.fp32_precision, torch.backends.mkldnn.matmul.fp32_precision = before


class Products(TorchDispatchMode):
    """Notes the setting under which each fp32 product is launched."""

    def __init__(self):
        super().__init__()
        self.settings = set()

    def __torch_dispatch__(self, op, types, args=(), kwargs=None):
        if op.overloadpacket.__name__.endswith("mm") and args[0].dtype == torch.float32:
            self.settings.add(CUBLAS.fp32_precision)
        return op(*args, **kwargs or {})


@pytest.mark.usefixtures("tf32")
def test_no_certified_road_multiplies_in_tf32(tmp_path):
    rows = problem(model := tiny_classifier().to(GPU), 2, 4)
    batch = TOKENIZER(["a film"], return_tensors="pt").to(GPU)
    roads = {
        "repair": lambda: imkern.repair(model, TOKENIZER, *rows, backend=BACKEND).save(tmp_path),
        "verify": lambda: verify(tmp_path),
        "load": lambda: imkern.load(tmp_path, backend=BACKEND).predict("a film"),
        "snapshot": lambda: imkern.optimize(model, frozen=True, backend=BACKEND)(**batch),
        "the caller's own": lambda: model(**batch),
    }
    for name, road in roads.items():
        with Products() as products:
            road()
        assert products.settings == {"tf32" if name == "the caller's own" else "ieee"}, name


@pytest.mark.usefixtures("tf32")
def test_torchs_settings_come_back_when_the_last_thread_leaves():
    def settings():
        new = CUBLAS, torch.backends.mkldnn.matmul, torch.backends.cudnn.conv
        return *(own.fp32_precision for own in new), torch.get_float32_matmul_precision()

    before, inside, done = settings(), threading.Event(), threading.Event()
    other = threading.Thread(target=ieee_products()(lambda: (inside.set(), done.wait(30))))
    with ieee_products():
        other.start()
        assert inside.wait(30)
    assert settings() == ("ieee", "ieee", "ieee", "highest")
    done.set()
    other.join()
    assert settings() == before == ("tf32", "tf32", "tf32", "high")


@pytest.fixture
def card(monkeypatch):
    """Its name can be changed."""
    monkeypatch.setattr(sixteen_bits, "candidates", lambda device: ("fp16", "bf16"))
    monkeypatch.setattr(device_cache, "card", lambda device: named["name"])
    return (named := {"name": "NVIDIA A10"})


def test_a_16_bit_certificate_holds_only_on_its_card(card, tmp_path):
    rows = problem(model := tiny_classifier().to(GPU), 2, 4)
    imkern.repair(model, TOKENIZER, *rows, precision="fp16", backend="torch").save(tmp_path)
    assert published(tmp_path)["precisions"]["fp16"].startswith("torch on NVIDIA A10 ")
    shutil.rmtree(evidence_of(tmp_path))

    def logits(*precision):
        return imkern.load(tmp_path, *precision, backend="torch").logits("a film").tolist()

    assert logits() == logits("fp16") != logits("fp32")
    card["name"] = "NVIDIA L4"
    assert logits() == logits("fp32")
    with pytest.raises(imkern.ImkernError, match=r"on NVIDIA A10 .* this is torch on NVIDIA L4"):
        logits("fp16")


def test_a_certificate_names_the_back_end_that_really_ran(monkeypatch):
    """As when the check on first use turns "auto" away from the fastest."""
    pytest.importorskip("triton")
    monkeypatch.setattr(frozen, "trusted", lambda *_: backends.module("torch"))
    rows = problem(model := tiny_classifier(layers=1, heads=1).to(GPU), 1, 0)
    result = imkern.repair(model, TOKENIZER, rows[0], precision="fp16", backend="triton")
    assert result.report["precisions"]["fp16"].startswith("torch on ")


@pytest.mark.usefixtures("without_a_gpu")
def test_a_repair_on_a_cpu_says_that_a_guarantee_for_fp16_lapses():
    rows = problem(model := tiny_classifier(), 2, 4)
    imkern.repair(model, TOKENIZER, *rows, precision="fp16", backend="torch")
    report = imkern.repair(model, TOKENIZER, problem(model, 1, 0, seed=5)[0]).report
    assert (report["status"], report["precisions"]) == ("repaired", {})
    assert any("for fp16 have lapsed" in notice for notice in report["notices"])
