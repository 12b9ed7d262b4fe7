"""A stock model in onnxruntime, with its graph optimisations and as many threads as torch has."""

import logging
import tempfile
import warnings
from collections.abc import Sequence
from pathlib import Path

import onnx
import onnxruntime
import torch
from torch import Tensor, nn

from imkern.tools.bench.tracing import FirstOutput, Served, example


def export(model: nn.Module, names: Sequence[str], path: Path) -> None:
    """Exports by tracing, which takes seconds where the newer exporter takes a minute."""
    axes = {name: {0: "batch", 1: "length"} for name in names}
    with warnings.catch_warnings(action="ignore"):
        module, inputs = FirstOutput(model, names).eval(), example(names)
        torch.onnx.export(module, inputs, path, input_names=names, dynamic_axes=axes, dynamo=False)


def quantize(path: Path, into: Path) -> None:
    """Quantizes as imkern does: only the weights of products, with a scale for each output."""
    from onnxruntime.quantization import quantize_dynamic

    vnni = any(torch.cpu.get_capabilities().get(name) for name in ("avx512_vnni", "avx_vnni"))
    logging.disable(logging.WARNING)
    try:  # without VNNI its sums can saturate, unless the weights have seven bits
        quantize_dynamic(
            *(path, into, ["MatMul", "Attention"]),
            per_channel=True,
            reduce_range=not vnni,
            extra_options={"DefaultTensorType": onnx.TensorProto.FLOAT},  # after a fused operation
        )
    finally:
        logging.disable(logging.NOTSET)


def load(path: Path) -> Served:
    options = onnxruntime.SessionOptions()
    options.intra_op_num_threads, options.log_severity_level = torch.get_num_threads(), 3
    options.add_session_config_entry("session.force_spinning_stop", "1")  # or it would slow others
    session = onnxruntime.InferenceSession(path, options, providers=["CPUExecutionProvider"])
    names = [node.name for node in session.get_inputs()]

    def run(**batch: Tensor) -> list[Tensor]:
        outputs = session.run(None, {name: batch[name].numpy() for name in names})
        return [torch.from_numpy(output) for output in outputs]

    return run


def served(model: nn.Module, names: Sequence[str], *, int8: bool) -> Served:
    """The model in onnxruntime, as a function of the inputs with these names."""
    with tempfile.TemporaryDirectory() as folder:
        export(model, names, path := Path(folder, "model.onnx"))
        if int8:
            quantize(path, path := Path(folder, "int8.onnx"))
        return load(path)
