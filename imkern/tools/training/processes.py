"""The processes that train together, and this one's place among them."""

import os
from dataclasses import dataclass

import torch
from accelerate import PartialState
from accelerate.utils import parse_flag_from_env
from torch import Tensor, distributed

from imkern.errors import ImkernError
from imkern.runtime.storage.files import reading


@dataclass(frozen=True)
class Processes:
    device: torch.device
    rank: int = 0
    count: int = 1
    bf16: bool = False  # whether the launcher asked for it

    def sum(self, value: Tensor) -> float:
        if self.count > 1:
            distributed.all_reduce(value := value.clone())
        return float(value)

    def check_same_progress(self, done: int) -> None:
        """Waits for all processes, and raises unless each found the same amount of work done."""
        both = torch.tensor([done, -done], device=self.device)
        if self.count > 1:
            distributed.all_reduce(both, distributed.ReduceOp.MAX)
        if both.sum():
            raise ImkernError("To resume on several machines, all must see the same --out folder.")


def launched(device: torch.device) -> Processes:
    """Joins the other processes, if torchrun or accelerate started several.

    An `Accelerator` would fix one precision for the whole process, and a study mixes them.
    """
    with reading("ACCELERATE_USE_CPU", "true or false"):
        device = torch.device("cpu") if parse_flag_from_env("ACCELERATE_USE_CPU") else device
    precision = os.environ.get("ACCELERATE_MIXED_PRECISION", "no")
    if precision not in ("no", "bf16"):
        raise ImkernError(
            f"accelerate is set to the mixed precision {precision}, and imkern trains in fp32 "
            "or bf16. Launch it with --mixed_precision no, or bf16."
        )
    state = PartialState(cpu=device.type == "cpu")
    count = state.num_processes
    if count > 1 and device.type != "cpu" and device.index is not None:
        raise ImkernError(
            f"--device {device} names one GPU, and each of the {count} processes needs "
            "its own. Leave it out, and choose the GPUs with CUDA_VISIBLE_DEVICES."
        )
    device = state.device if count > 1 else device
    return Processes(device, state.process_index, count, precision == "bf16")
