"""Sharing forward passes between the processes that torchrun started."""

import numpy
import torch
from torch import distributed

from imkern.runtime.predict.decisions import Values
from imkern.runtime.predict.shards import Shard


class JoinedShard(Shard):
    def merged(self, part: Values) -> Values:
        own = torch.as_tensor(part)  # which shares an array's memory
        distributed.all_reduce(total := own.cpu())
        own.copy_(total)
        return part

    def first(self, own: Values) -> Values:
        distributed.broadcast(value := torch.as_tensor(own).detach().cpu().contiguous().clone(), 0)
        return value.numpy() if isinstance(own, numpy.ndarray) else value.to(own.device)
