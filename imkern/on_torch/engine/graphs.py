"""A whole plan as CUDA graphs: one for each bucket of sizes, captured at its first request."""

from collections.abc import Callable
from functools import partial
from itertools import accumulate
from operator import sub

import numpy
import torch
from torch import Tensor

from imkern.errors import warn_slower
from imkern.on_torch.engine import capture
from imkern.runtime.engine.buckets import Bucket, bucket_for, common_buckets
from imkern.runtime.engine.operations import TEXTS
from imkern.runtime.engine.plan import Plan
from imkern.runtime.engine.request import MAX_TEXTS, MAX_TOKENS, Inputs

RunPlan = Callable[[Plan, dict[str, Tensor], int, int], tuple[Tensor, ...]]
"""As `Interpreter.run`."""


def _looseness(bucket: Bucket) -> tuple[int, int]:
    """The bound on the length counts first, since it chooses among attention's kernels."""
    return bucket.longest, bucket.texts


class Graphs:
    """A request is one copy to the device, one replay, and one copy of each output.

    Copies from and to the host go through pinned memory, so nothing waits during a turn.
    """

    @torch.inference_mode(False)
    def __init__(
        self,
        plan: Plan,
        run: RunPlan,
        device: torch.device,
        limits: tuple[int, int],
        pads: bool,
        recorder: capture.Recorder,
    ) -> None:
        """`limits` has the most texts of a request, and the most tokens of a text."""
        self.plan, self._run, self._pads, self._recorder = plan, run, pads, recorder
        self._max_batch, self._max_length = limits
        most = min(self._max_batch * self._max_length, MAX_TOKENS), min(self._max_batch, MAX_TEXTS)
        tokens, texts, _ = self._largest = bucket_for(*most, 1, pads)
        self._given = torch.empty(self._starts(self._largest)[-1], dtype=torch.int64, device=device)
        self._outputs = [
            self._given.new_empty(
                texts if buffer.rows == TEXTS else tokens, buffer.width, dtype=buffer.dtype.in_torch
            )
            for buffer in plan.outputs
        ]
        self.replays: dict[Bucket, capture.Work] = {}
        self._layouts: dict[Bucket, tuple[list[int], Tensor]] = {}
        self._common: dict[int, list[Bucket]] = {}  # by their tokens
        self._can_capture = True

    def _starts(self, bucket: Bucket) -> list[int]:
        """Where each input starts in the one buffer that they share, and where the last ends.

        The offsets come first. All start at a multiple of 16 bytes, as a tensor of its own does,
        or Triton would compile again.
        """
        _, *others = self.plan.inputs.values()
        sizes = (bucket.texts if buffer.rows == TEXTS else bucket.tokens for buffer in others)
        return [0, *accumulate(sizes, initial=bucket.texts + 2)]

    def _send(self, inputs: Inputs, bucket: Bucket) -> None:
        if bucket not in self._layouts:
            *starts, size = self._starts(bucket)
            self._layouts[bucket] = starts, self._given[:size]
        (starts, given), offsets = self._layouts[bucket], inputs["offsets"]
        # torch reuses a pinned block only once the copies from it are done.
        host = torch.empty(given.shape, dtype=torch.int64, device="cpu", pin_memory=given.is_cuda)
        (values := host.numpy()).fill(0)
        for name, start in zip(self.plan.inputs, starts, strict=True):
            values[start : start + len(inputs[name])] = inputs[name]
        values[len(offsets) : bucket.texts + 1] = bucket.tokens
        spare_ends = range(offsets[-1] + bucket.longest, bucket.tokens, bucket.longest)
        for at, end in enumerate(spare_ends, len(offsets)):
            values[at] = end
        given.copy_(host, non_blocking=True)

    def _work(self, bucket: Bucket) -> None:
        parts = self._given.tensor_split(self._starts(bucket)[1:])
        inputs = dict(zip(self.plan.inputs, parts, strict=False))
        inputs["offsets"] = inputs["offsets"][:-1]
        results = self._run(self.plan, inputs, bucket.tokens, bucket.longest)
        for output, result in zip(self._outputs, results, strict=True):
            output[: len(result)] = result

    def _capture(self, bucket: Bucket) -> None:
        """It leaves the outputs too. A capture forbids compiling, so the work runs before it."""
        self._work(bucket)
        try:
            self.replays[bucket] = self._recorder.record(partial(self._work, bucket))
        except capture.CaptureError as error:
            self._can_capture = False
            warn_slower(f"A CUDA graph could not be captured, so no more will be ({error})")

    def _fits(self, bucket: Bucket) -> bool:
        within = bucket.tokens <= self._largest.tokens and bucket.texts <= self._largest.texts
        return within and not (self._pads and bucket.is_too_square)

    def warm_up(self, batch_tokens: int) -> None:
        """Captures graphs that hold the common requests of up to so many tokens."""
        # Padded attention pays for a bucket's every text, so no graph stands in for another there.
        most = min(batch_tokens, self._max_length if self._pads else self._largest.tokens)
        nothing = {name: numpy.zeros(1, numpy.int64) for name in self.plan.inputs}
        for bucket in filter(self._fits, common_buckets(most, self._max_length, self._pads)):
            with self._recorder.turn():
                if self._can_capture and bucket not in self.replays:
                    self._send(nothing, bucket)
                    self._capture(bucket)
                if bucket in self.replays and not self._pads:
                    others = self._common.get(bucket.tokens, ())
                    self._common[bucket.tokens] = sorted({*others, bucket}, key=_looseness)

    def _bucket(self, offsets: numpy.ndarray) -> Bucket | None:
        """Its own, unless that has no graph yet and a common one with as many rows holds it."""
        ends = offsets.tolist()
        tokens, texts, longest = ends[-1], len(ends) - 1, max([1, *map(sub, ends[1:], ends)])
        own = bucket_for(tokens, texts, longest, self._pads)
        if texts > self._max_batch or longest > self._max_length or not self._fits(own):
            return None
        common = () if own in self.replays else self._common.get(own.tokens, ())
        return next((bucket for bucket in common if bucket.holds(tokens, texts, longest)), own)

    def __call__(self, inputs: Inputs, to_host: bool = False) -> tuple[Tensor, ...] | None:
        """The plan's outputs in new tensors, or None if no graph can take this request."""
        offsets, place = inputs["offsets"], "cpu" if to_host else self._given.device
        if (bucket := self._bucket(offsets)) is None:
            return None
        with self._recorder.turn() as turn:
            if not (bucket in self.replays or self._can_capture):
                return None
            self._send(inputs, bucket)
            (self.replays.get(bucket) or partial(self._capture, bucket))()
            rows = (
                len(offsets) - 1 if buffer.rows == TEXTS else offsets[-1]
                for buffer in self.plan.outputs
            )
            results = tuple(
                output[:count].to(place, non_blocking=True, copy=True)
                for output, count in zip(self._outputs, rows, strict=True)
            )
        if to_host:  # after the turn, so that another thread can send its request meanwhile
            turn.end.synchronize()
        return results


def graphs_of(
    plan: Plan, run: RunPlan, device: torch.device, limits: tuple[int, int] | None, pads: bool
) -> Graphs | None:
    """Returns None without limits, off a GPU, or if the plan takes vectors."""
    recorder = capture.recorder(device) if limits and "vectors" not in plan.inputs else None
    return Graphs(plan, run, device, limits, pads, recorder) if recorder and limits else None
