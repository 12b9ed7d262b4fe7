"""Where the benchmarks run, and how a record says so."""

import json
from functools import partial

import torch

from imkern.tools.bench import records

GPU = torch.cuda.is_available()
DEVICE = torch.device("cuda", 0) if GPU else torch.device("cpu")
DTYPE = torch.bfloat16 if GPU else torch.float32
RIVALS = "onnxruntime", "openvino", "nncf", "ctranslate2", "llama_cpp_python", "zentorch"
record = partial(records.record, DEVICE, ("triton", *RIVALS, "osqp"))


def show(**results):
    print(json.dumps(record(**results), indent=1))
