"""Where the benchmarks run, and how a record says so."""

import json
import re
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


def save(path, results):
    """With four digits, and with a line for each contender and for each list of numbers."""
    rounded = json.loads(json.dumps(results), parse_float=lambda text: float(f"{float(text):.4g}"))
    flat = r'\{\s*"(?:runs|median_s)"[^{}]*}|\[[-+\d\s.,e]*]'
    text = re.sub(
        flat, lambda found: json.dumps(json.loads(found[0])), json.dumps(rounded, indent=1)
    )
    path.parent.mkdir(parents=True, exist_ok=True)
    path.write_text(text + "\n")
