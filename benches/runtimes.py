"""A stock encoder in other runtimes, which are not imkern's dependencies: pip install ".[rivals]"

A runtime saves one file for each of its settings. The file's name starts with the precision, as in
"int8, fused.onnx". Loading it gives a function from a batch to the last hidden states.
"""

import ctypes
import shutil
import sys
import tempfile
from collections.abc import Callable
from functools import partial
from importlib.util import find_spec
from pathlib import Path
from typing import NamedTuple

import numpy
import torch

from imkern.on_transformers.copies import shared_copy
from imkern.tools.bench import onnx_rival, openvino_rival, tracing

INPUTS = ["input_ids", "attention_mask"]
DTYPES = {"fp32": torch.float32, "bf16": torch.bfloat16}
LLAMA_TOKENS = 128  # of short texts in one call: it attends over a call's tokens as over one text


def _unpadded(batch):
    return [ids[mask.bool()].tolist() for ids, mask in zip(*map(batch.get, INPUTS), strict=True)]


def save_onnxruntime(model, folder, calibration):
    """As exported, and after the fusions of its own tool. Its CPU provider has no bf16 products."""
    from onnxruntime.quantization.matmul_nbits_quantizer import MatMulNBitsQuantizer
    from onnxruntime.transformers.optimizer import optimize_model

    config, plain, fused = model.config, folder / "fp32.onnx", folder / "fp32, fused.onnx"
    onnx_rival.export(model, INPUTS, plain)
    (eager := shared_copy(model)).set_attn_implementation("eager")  # which the tool knows
    onnx_rival.export(eager, INPUTS, fused)
    sizes = config.num_attention_heads, config.hidden_size
    graph = optimize_model(str(fused), "bert", *sizes, opt_level=0)
    attentions = graph.get_fused_operator_statistics()["Attention"]
    assert attentions == config.num_hidden_layers or config.model_type != "bert"
    graph.save_model_to_file(str(fused))
    onnx_rival.quantize(plain, folder / "int8.onnx")
    onnx_rival.quantize(fused, folder / "int8, fused.onnx")
    blocks = MatMulNBitsQuantizer(str(plain), bits=8, is_symmetric=True, accuracy_level=4)
    blocks.process()
    blocks.model.save_model_to_file(str(folder / "int8, in blocks.onnx"))


def load_onnxruntime(path):
    run = onnx_rival.load(path)
    return lambda batch: run(**batch)[0]


def save_openvino(model, folder, calibration):
    import nncf
    import openvino

    graph = openvino_rival.convert(model, INPUTS)
    calibrated = openvino_rival.quantize(graph, INPUTS, calibration)
    graphs = {
        "fp32": graph,
        "bf16": graph,
        "int8": calibrated,
        "int8, with bf16": calibrated,
        "int8, dynamic": nncf.compress_weights(graph.clone()),
    }
    for setting, saved in graphs.items():
        (folder / setting).mkdir()
        openvino.save_model(saved, folder / setting / "model.xml", compress_to_fp16=False)


def load_openvino(path):
    run = openvino_rival.load(path / "model.xml", INPUTS, bf16="bf16" in path.name)
    return lambda batch: run(**batch)[0]


def save_ctranslate2(model, folder, calibration):
    """Its 16-bit floats are only for a GPU."""
    from ctranslate2.converters.transformers import BertLoader

    spec = BertLoader().get_model_spec(model)
    spec.register_vocabulary([str(token) for token in range(model.config.vocab_size)])
    spec.config.layer_norm_epsilon, spec.config.unk_token = model.config.layer_norm_eps, "0"
    spec.validate()
    spec.optimize()
    (folder / "fp32").mkdir()
    spec.save(str(folder / "fp32"))
    shutil.copytree(folder / "fp32", folder / "int8")  # it quantizes as it loads


def load_ctranslate2(path):
    import ctranslate2

    kind, threads = path.name.replace("fp", "float"), torch.get_num_threads()
    encoder = ctranslate2.Encoder(str(path), compute_type=kind, intra_threads=threads)
    return lambda batch: torch.from_numpy(
        numpy.array(encoder.forward_batch(_unpadded(batch)).last_hidden_state)
    )


def save_llama(model, folder, calibration):
    """The tensors and types that its converter writes. It is given ids, so it has no vocabulary."""
    import gguf

    config, types = model.config, gguf.GGMLQuantizationType
    names = gguf.get_tensor_name_map(gguf.MODEL_ARCH.BERT, config.num_hidden_layers)
    kinds = {"fp32": types.F32, "bf16": types.BF16, "fp16": types.F16, "int8": types.Q8_0}
    for precision, kind in kinds.items():
        writer = gguf.GGUFWriter(folder / f"{precision}.gguf", "bert")
        writer.add_block_count(config.num_hidden_layers)
        writer.add_context_length(config.max_position_embeddings)
        writer.add_embedding_length(config.hidden_size)
        writer.add_feed_forward_length(config.intermediate_size)
        writer.add_head_count(config.num_attention_heads)
        writer.add_layer_norm_eps(config.layer_norm_eps)
        writer.add_causal_attention(False)
        writer.add_tokenizer_model("none")
        writer.add_vocab_size(config.vocab_size)
        writer.add_token_type_count(config.type_vocab_size)
        for name, weight in model.named_parameters():
            if not name.startswith("pooler"):
                stored = kind if weight.dim() == 2 and name.startswith("encoder") else types.F32
                values = gguf.quantize(weight.detach().numpy(), stored)
                own_name = names.get_name(name, try_suffixes=(".weight", ".bias"))
                writer.add_tensor(own_name, values, raw_dtype=stored)
        writer.write_header_to_file()
        writer.write_kv_data_to_file()
        writer.write_tensors_to_file()
        writer.close()


def load_llama(path):
    import llama_cpp as llama

    llama._logger.set_verbose(False)
    loading = llama.llama_model_default_params()
    loading.load_mode = llama.LLAMA_LOAD_MODE_NONE  # a mapped file can be paged out between turns
    model = llama.llama_model_load_from_file(bytes(path), loading)
    options, most = llama.llama_context_default_params(), llama.llama_model_n_ctx_train(model)
    options.n_ctx = options.n_batch = options.n_ubatch = most
    options.n_threads = options.n_threads_batch = torch.get_num_threads()
    options.n_seq_max, options.kv_unified = LLAMA_TOKENS, True
    options.embeddings, options.pooling_type = True, llama.LLAMA_POOLING_TYPE_NONE
    options.flash_attn_type = llama.LLAMA_FLASH_ATTN_TYPE_ENABLED  # which is faster in every case
    context, width = llama.llama_init_from_model(model, options), llama.llama_model_n_embd(model)
    packed = llama.llama_batch_init(most, 0, 1)
    tokens, positions, counts, wanted = (
        numpy.ctypeslib.as_array(field, (most,))
        for field in (packed.token, packed.pos, packed.n_seq_id, packed.logits)
    )
    counts[:], wanted[:] = 1, True
    owners = numpy.zeros(most, numpy.int32)
    for place in range(most):
        packed.seq_id[place] = owners[place:].ctypes.data_as(ctypes.POINTER(ctypes.c_int32))

    def run(batch):
        ids, real = batch["input_ids"].numpy(), batch["attention_mask"].numpy() > 0
        hidden = numpy.zeros((*ids.shape, width), numpy.float32)
        step = max(1, LLAMA_TOKENS // ids.shape[1])
        for first in range(0, len(ids), step):
            texts, places = real[first : first + step].nonzero()
            count = packed.n_tokens = len(texts)
            tokens[:count] = ids[first + texts, places]
            positions[:count], owners[:count] = places, texts
            if status := llama.llama_encode(context, packed):
                raise RuntimeError(f"llama_encode returned {status}.")
            found = numpy.ctypeslib.as_array(llama.llama_get_embeddings(context), (count, width))
            hidden[first + texts, places] = found
        return torch.from_numpy(hidden)

    return run


def save_inductor(model, folder, calibration, options=()):
    """torch.compile's code, made ahead of time, with the weights frozen into it and prepacked."""
    example = tuple(torch.ones(8, 128, dtype=torch.int64) for _ in INPUTS)
    sizes = {0: torch.export.Dim.DYNAMIC, 1: torch.export.Dim.DYNAMIC}
    options = {"freezing": True, "cpp.dynamic_threads": True, **dict(options)}
    for precision, dtype in DTYPES.items():
        encoder = tracing.FirstOutput(shared_copy(model).to(dtype), INPUTS).eval()
        program = torch.export.export(encoder, example, dynamic_shapes=((sizes, sizes),))
        with torch._inductor.config.patch(options):
            path = str(folder / f"{precision}.pt2")
            torch._inductor.aoti_compile_and_package(program, package_path=path)


def load_inductor(path):
    run = torch._inductor.aoti_load_package(str(path), run_single_threaded=True)
    return lambda batch: run(*(batch[name].contiguous() for name in INPUTS))


def save_zentorch(model, folder, calibration):
    import zentorch

    options = {"joint_custom_post_pass": zentorch.export_optimize_pass}
    save_inductor(model, folder, calibration, options)


def load_zentorch(path):
    import zentorch  # noqa: F401 (the compiled code calls its library)

    return load_inductor(path)


class Runtime(NamedTuple):
    module: str
    save: Callable
    load: Callable
    only_bert: bool = False  # of the families that are timed


RUNTIMES = {
    "onnxruntime": Runtime("onnxruntime", save_onnxruntime, load_onnxruntime),
    "OpenVINO": Runtime("openvino", save_openvino, load_openvino),
    "CTranslate2": Runtime("ctranslate2", save_ctranslate2, load_ctranslate2, only_bert=True),
    "llama.cpp": Runtime("llama_cpp", save_llama, load_llama, only_bert=True),
    "torch.compile": Runtime("torch", save_inductor, load_inductor),
    "zentorch": Runtime("zentorch", save_zentorch, load_zentorch),
}


def prepare(name, model, folder, calibration):
    """Fills the runtime's folder within `folder`, whole or not at all, unless it is there."""
    runtime = RUNTIMES[name]
    if (folder / name).exists() or (runtime.only_bert and model.config.model_type != "bert"):
        return
    if not find_spec(runtime.module):
        print(f"{name} is not installed, and is left out.", file=sys.stderr)
        return
    folder.mkdir(parents=True, exist_ok=True)
    with tempfile.TemporaryDirectory(dir=folder) as temporary:
        (draft := Path(temporary, "draft")).mkdir()
        runtime.save(model, draft, calibration)
        draft.rename(folder / name)


def prepared(names, folder):
    """Each setting's name, such as "onnxruntime, int8, fused", and the call that loads it."""
    return {
        f"{name}, {path.stem}": partial(RUNTIMES[name].load, path)
        for name in names
        for path in sorted((folder / name).glob("*"))
    }
