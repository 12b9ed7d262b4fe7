"""A stock classifier in other runtimes. Each function maps a batch to the logits.

They are not among imkern's dependencies: pip install ".[rivals]". One that is missing is left out.
"""

import os
from importlib.util import find_spec

import numpy
import torch

from imkern.on_transformers.copies import shared_copy
from imkern.tools.bench import onnx_rival

os.environ["CI"] = "true"  # which turns off the telemetry of OpenVINO and NNCF
INPUTS = ["input_ids", "attention_mask"]


def _exported(model, folder):
    if not (path := folder / "model.onnx").exists():
        onnx_rival.export(model, INPUTS, path)
    return path


def onnxruntime(model, precision, folder, batches):
    """As exported, and after the fusions of its own tool for transformers."""
    from onnxruntime.transformers.optimizer import optimize_model

    if precision == "bf16":  # its CPU provider has no such products
        return {}
    paths = {"onnxruntime": _exported(model, folder), "onnxruntime, fused": folder / "fused.onnx"}
    if not paths["onnxruntime, fused"].exists():
        sizes = model.config.num_attention_heads, model.config.hidden_size
        (plain := shared_copy(model)).set_attn_implementation("eager")  # which the tool knows
        onnx_rival.export(plain, INPUTS, paths["onnxruntime, fused"])
        fused = optimize_model(str(paths["onnxruntime, fused"]), "bert", *sizes, opt_level=0)
        attentions = fused.get_fused_operator_statistics()["Attention"]
        assert attentions == model.config.num_hidden_layers or model.config.model_type != "bert"
        fused.save_model_to_file(str(paths["onnxruntime, fused"]))
    found = {}
    for name, path in paths.items():
        if precision == "int8":
            onnx_rival.quantize(path, path := folder / "int8.onnx")
        found[name] = lambda batch, run=onnx_rival.load(path): run(**batch)[0]  # noqa: B008
    return found


def openvino(model, precision, folder, batches):
    """With the hint for latency. int8 is NNCF's, calibrated on the batches."""
    import openvino

    core = openvino.Core()
    graph = core.read_model(_exported(model, folder))
    if precision == "bf16" and "BF16" not in core.get_property("CPU", "OPTIMIZATION_CAPABILITIES"):
        return {}
    if precision == "int8":
        import nncf

        rows = nncf.Dataset(
            [{name: batch[name][:1].numpy() for name in INPUTS} for batch in batches]
        )
        graph = nncf.quantize(
            graph, rows, model_type=nncf.ModelType.TRANSFORMER, fast_bias_correction=True
        )
    settings = {
        "PERFORMANCE_HINT": "LATENCY",
        "INFERENCE_NUM_THREADS": torch.get_num_threads(),
        "INFERENCE_PRECISION_HINT": "bf16" if precision == "bf16" else "f32",
        "ENABLE_CPU_PINNING": False,  # or it would pin the thread that all contenders share
    }
    request = core.compile_model(graph, "CPU", settings).create_infer_request()
    return {
        "OpenVINO": lambda batch: torch.from_numpy(
            request.infer({n: batch[n].numpy() for n in INPUTS})[0]
        )
    }


def ctranslate2(model, precision, folder, batches):
    """It takes texts without padding, and ends at the pooler. torch runs the last Linear."""
    import ctranslate2
    from ctranslate2.converters.transformers import BertLoader

    if precision == "bf16" or model.config.model_type != "bert":  # bf16 is only for a GPU
        return {}
    if not (path := folder / "ctranslate2").exists():
        spec = BertLoader().get_model_spec(model.bert)
        spec.register_vocabulary([str(i) for i in range(model.config.vocab_size)])
        spec.config.layer_norm_epsilon, spec.config.unk_token = model.config.layer_norm_eps, "0"
        spec.validate()
        spec.optimize()
        path.mkdir()
        spec.save(str(path))
    kind = {"fp32": "float32", "int8": "int8"}[precision]
    encoder = ctranslate2.Encoder(
        str(path), compute_type=kind, intra_threads=torch.get_num_threads()
    )

    def run(batch):
        texts = [
            ids[mask.bool()].tolist() for ids, mask in zip(*(batch[n] for n in INPUTS), strict=True)
        ]
        return model.classifier(
            torch.from_numpy(numpy.array(encoder.forward_batch(texts).pooler_output))
        )

    return {"CTranslate2": run}


def inductor(model, precision, folder, batches):
    """torch.compile, with the weights frozen into the code and prepacked."""
    if precision == "int8":
        return {}
    torch._inductor.config.freezing = True
    frozen = shared_copy(model).to(torch.bfloat16 if precision == "bf16" else torch.float32)
    run = torch.compile(frozen, dynamic=True)
    return {"torch.compile": lambda batch: run(**batch).logits.float()}


RUNTIMES = {
    "onnxruntime": onnxruntime,
    "openvino": openvino,
    "ctranslate2": ctranslate2,
    "torch": inductor,
}


def installed(model, precision, folder, batches, names=RUNTIMES):
    found = {}
    for name in filter(find_spec, names):
        found |= RUNTIMES[name](model, precision, folder, batches)
    return found
