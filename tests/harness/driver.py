"""Triton's real launcher on a driver whose functions do nothing, with tensors in host memory."""

import tempfile
from contextlib import contextmanager
from dataclasses import replace
from types import SimpleNamespace
from unittest.mock import patch

import torch
import triton
from transformers import BertConfig
from triton.backends.compiler import GPUTarget
from triton.backends.nvidia import driver

from imkern.on_torch.engine.checks import layer_call
from imkern.on_torch.engine.choices import nth_candidate
from imkern.on_torch.kernels.triton import launch
from imkern.on_torch.kernels.triton.ahead import stand_in_driver
from imkern.on_transformers.dry_run import meta_layers
from imkern.runtime import backends
from imkern.runtime.blocks.block import Packing
from imkern.runtime.contract import Sequences
from imkern.runtime.solvers import solver_for

STREAM, TOKENS = 7, 16
ANSWERS = {
    "cuCtxGetCurrent": "(long* context) { *context = 1; return 0; }",
    "cuDeviceGetAttribute": "(int* value) { *value = 227 * 1024; return 0; }",
    "cuFuncGetAttribute": "(int* value) { *value = 1024; return 0; }",
    "cuModuleLoadData": "(long* module) { *module = 1; return 0; }",
    "cuModuleGetFunction": "(long* function) { static long n; *function = ++n; return 0; }",
    "cuPointerGetAttribute": "(long* value, int, long pointer) { *value = pointer; return 0; }",
}


@contextmanager
def idle_gpu(**answers):
    """An sm_90. The process cannot use a real GPU afterwards."""
    with (
        tempfile.TemporaryDirectory() as folder,
        patch.dict("os.environ", TRITON_LIBCUDA_PATH=folder),
        stand_in_driver(0, ANSWERS | answers),
    ):
        active = SimpleNamespace(
            get_current_device=lambda: 0,
            get_current_stream=lambda device: STREAM,
            get_current_target=lambda: GPUTarget("cuda", 90, 32),
            utils=driver.CudaUtils(),
            launcher_cls=driver.CudaLauncher,
        )
        with patch.object(triton.runtime.driver, "_active", active):
            yield


class _Forgetful(dict):
    def __setitem__(self, key, value):
        pass


def through_tritons_dispatch():
    return patch.object(launch, "_READY", _Forgetful())


def frozen_layer(config):
    """As a function of nothing."""
    (layer,) = meta_layers(BertConfig(num_hidden_layers=1), torch.bfloat16, training=False)
    tensors = [torch.empty_like(tensor, device="cpu") for tensor in layer.tensors]
    layer = replace(layer, tensors=tensors, solver=solver_for(config))
    x = torch.zeros(TOKENS, 768, dtype=torch.bfloat16)
    packing = Packing(Sequences(torch.tensor([0, TOKENS]), TOKENS, TOKENS))
    return layer_call(layer, backends.module("triton"), x, packing, x.dtype, nth_candidate(1))
