"""Products with all the bits of their dtype, whatever torch has been told to cut."""

import os
import threading
from collections.abc import Iterator
from contextlib import ExitStack, contextmanager
from typing import Any

import torch

_lock, _restoring, _users = threading.Lock(), ExitStack(), 0
os.register_at_fork(
    before=_lock.acquire, after_in_parent=_lock.release, after_in_child=_lock.release
)


def _change(owner: Any, name: str, value: object) -> None:
    _restoring.callback(setattr, owner, name, getattr(owner, name))
    setattr(owner, name, value)


def _switch_off_shortcuts() -> None:
    backends: Any = torch.backends
    cublas, onednn = backends.cuda.matmul, backends.mkldnn
    for convolution in backends.cudnn.conv, onednn.conv:
        if convolution.fp32_precision not in ("ieee", "none"):
            _change(convolution, "fp32_precision", "ieee")
    if {cublas.fp32_precision, onednn.matmul.fp32_precision} - {"ieee", "none"}:
        for product in cublas, onednn.matmul:
            _change(product, "fp32_precision", "ieee")
        # torch has an older setting too, and raises if it is read while the two disagree.
        _restoring.callback(
            torch.set_float32_matmul_precision, torch.get_float32_matmul_precision()
        )
        torch.set_float32_matmul_precision("highest")
    if cublas.allow_fp16_accumulation:
        _change(cublas, "allow_fp16_accumulation", False)


@contextmanager
def ieee_products() -> Iterator[None]:
    """No TF32 or bf16 stands in for fp32 within the block, and fp16 products sum in fp32.

    torch's settings are the whole process's, so they come back when the last thread leaves.
    """
    global _users
    with _lock:
        if not _users:
            _switch_off_shortcuts()
        _users += 1
    try:
        yield
    finally:
        with _lock:
            _users -= 1
            if not _users:
                _restoring.close()
