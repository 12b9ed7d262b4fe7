"""Running a command in every process that torchrun started. Only the first one prints."""

import argparse
import os
from collections.abc import Iterator
from contextlib import ExitStack, contextmanager, redirect_stderr, redirect_stdout

from imkern.errors import ImkernError
from imkern.runtime.backends import find_device
from imkern.runtime.predict.shards import ALONE, Shard


@contextmanager
def joined(args: argparse.Namespace) -> Iterator[Shard]:
    """Joins the other processes, and sets `args.device` to this one's own GPU."""
    if "TORCHELASTIC_RUN_ID" not in os.environ or int(os.environ["WORLD_SIZE"]) == 1:
        yield ALONE
        return
    import torch
    from torch import distributed

    from imkern.on_torch.torchrun import JoinedShard

    if (device := find_device(args.device)).type != "cpu":
        if device.index is not None:
            raise ImkernError(
                f"--device {device} names one GPU, and each process needs its own. Leave it out, "
                "and choose the GPUs with CUDA_VISIBLE_DEVICES."
            )
        args.device = str(find_device(f"{device.type}:{os.environ['LOCAL_RANK']}"))
        torch.accelerator.set_device_index(args.device)
    with ExitStack() as stack:
        if not distributed.is_initialized():
            # Only training exchanges tensors on a GPU, and nccl connects when it is first used.
            distributed.init_process_group(
                "cpu:gloo,cuda:nccl" if device.type == "cuda" else "gloo"
            )
            stack.callback(distributed.destroy_process_group)
        shard = JoinedShard(distributed.get_rank(), distributed.get_world_size())
        if shard.rank:
            nowhere = stack.enter_context(open(os.devnull, "w", encoding="utf-8"))
            stack.enter_context(redirect_stdout(nowhere))
            stack.enter_context(redirect_stderr(nowhere))
        yield shard
