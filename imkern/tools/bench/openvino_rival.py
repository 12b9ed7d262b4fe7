"""A stock model in OpenVINO, with its hint for latency and as many threads as torch has."""

import logging
import os
import warnings
from collections.abc import Iterable, Mapping, Sequence
from typing import Any

import numpy
import torch
from torch import Tensor, nn

from imkern.tools.bench.tracing import FirstOutput, Served, example

os.environ["CI"] = "true"  # which turns off the telemetry of OpenVINO and NNCF, if they come later


def convert(model: nn.Module, names: Sequence[str]) -> Any:
    import openvino

    module, shapes = FirstOutput(model, names).eval(), [([-1, -1], numpy.int64)] * len(names)
    with warnings.catch_warnings(action="ignore"):
        return openvino.convert_model(module, example_input=example(names), input=shapes)


def quantize(graph: Any, names: Sequence[str], calibration: Iterable[Mapping[str, Tensor]]) -> Any:
    """Weights and activations in int8, by NNCF's recipe for transformers."""
    import nncf

    nncf.set_log_level(logging.ERROR)  # it logs to standard output
    rows = nncf.Dataset([[row[name].numpy() for name in names] for row in calibration])
    return nncf.quantize(graph, rows, model_type=nncf.ModelType.TRANSFORMER)


def load(graph: Any, names: Sequence[str], *, bf16: bool) -> Served:
    """`graph` may be a file. An output holds only until the next call."""
    import openvino

    settings = {
        "PERFORMANCE_HINT": "LATENCY",
        "INFERENCE_NUM_THREADS": torch.get_num_threads(),
        "INFERENCE_PRECISION_HINT": "bf16" if bf16 else "f32",
        "ENABLE_CPU_PINNING": False,  # or it would pin the thread that all contenders share
    }
    request = openvino.compile_model(graph, "CPU", settings).create_infer_request()

    def run(**batch: Tensor) -> list[Tensor]:
        inputs = [batch[name].numpy() for name in names]
        return [torch.from_numpy(request.infer(inputs, share_inputs=True, share_outputs=True)[0])]

    return run
