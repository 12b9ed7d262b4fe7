"""Where the benchmarks run, and how a record says so."""

import json
from importlib import metadata

import torch

from imkern.tools.training.machine import hardware, versions

GPU = torch.cuda.is_available()
DEVICE = torch.device("cuda", 0) if GPU else torch.device("cpu")
DTYPE = torch.bfloat16 if GPU else torch.float32
RIVALS = "onnxruntime", "openvino", "nncf", "ctranslate2", "llama_cpp_python", "zentorch"
LIBRARIES = "triton", *RIVALS, "osqp"


def record(**results):
    found = {package.name.lower(): package.version for package in metadata.distributions()}
    libraries = versions() | {name: found.get(name) for name in LIBRARIES}
    machine = {"hardware": hardware(DEVICE), "threads": torch.get_num_threads()}
    return {"format": 1, **machine, "versions": libraries, **results}


def show(**results):
    print(json.dumps(record(**results), indent=1))
