"""Where the benchmarks run, and how a record says so."""

import json
from importlib import metadata

import torch

from imkern.tools.training.machine import hardware, versions

GPU = torch.cuda.is_available()
DEVICE = torch.device("cuda", 0) if GPU else torch.device("cpu")
DTYPE = torch.bfloat16 if GPU else torch.float32
LIBRARIES = ("triton", "onnxruntime", "openvino", "nncf", "ctranslate2", "osqp")


def record(**results):
    found = {one.name.lower(): one.version for one in metadata.distributions()}
    libraries = versions() | {name: found.get(name) for name in LIBRARIES}
    machine = {"hardware": hardware(DEVICE), "threads": torch.get_num_threads()}
    return {"format": 1, **machine, "versions": libraries, **results}


def show(**results):
    print(json.dumps(record(**results), indent=1))
