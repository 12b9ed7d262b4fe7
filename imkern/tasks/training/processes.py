"""This process among those that torchrun or accelerate started, if either did."""

import os

import torch
from accelerate import PartialState
from accelerate.utils import gather, parse_flag_from_env, reduce
from torch import Tensor


class Processes:
    """Making one joins the others.

    An `Accelerator` would fix one precision for the whole process, and a study mixes them.
    """

    def __init__(self, device: torch.device) -> None:
        if parse_flag_from_env("ACCELERATE_USE_CPU"):
            device = torch.device("cpu")
        precision = os.environ.get("ACCELERATE_MIXED_PRECISION", "no")
        if precision not in ("no", "bf16"):
            raise ValueError(
                f"accelerate is set to the mixed precision {precision}, and imkern trains in fp32 "
                "or bf16. Launch it with --mixed_precision no, or bf16."
            )
        state = PartialState(cpu=device.type == "cpu")
        self.count: int = state.num_processes
        self.rank: int = state.process_index
        self.bf16 = precision == "bf16"
        if self.count > 1 and device.type != "cpu" and device.index is not None:
            raise ValueError(
                f"--device {device} names one GPU, and each of the {self.count} processes needs "
                "its own. Leave it out, and choose the GPUs with CUDA_VISIBLE_DEVICES."
            )
        self.device: torch.device = state.device if self.count > 1 else device

    def sum(self, value: Tensor) -> float:
        return float(reduce(value, "sum"))

    def agree(self, value: int) -> bool:
        """Whether all have the same value. It waits for them."""
        return bool((gather(torch.tensor([value], device=self.device)) == value).all())
