"""Counts and times for Prometheus, under the names of text-embeddings-inference.

They are plain numbers, which several processes can add up. The library's own counters would also
take longer than the rest of a request.
"""

import re
from bisect import bisect_left
from collections import defaultdict
from collections.abc import Iterable, Sequence
from itertools import accumulate
from typing import NamedTuple

from prometheus_client import Metric, generate_latest
from prometheus_client.core import CounterMetricFamily, GaugeMetricFamily, HistogramMetricFamily
from prometheus_client.utils import floatToGoString

STAGES = ("tokenization", "queue", "inference")
Counts = list[dict[str, float]]  # of each metric in one process, as JSON has them
_TOTAL = re.compile(rb"^((?:# \w+ )?te_\w+)_total", re.MULTILINE)
_SECONDS = [1e-5 * 2**power for power in range(1, 23)]
_SIZES = [2**power for power in range(17)]


class _Counter:
    def __init__(self, name: str, meaning: str, label: str = "") -> None:
        """Without a label, it counts under the empty one."""
        self._name, self._meaning, self._labels = name, meaning, [label] if label else []
        self.of = defaultdict[str, int](int, {} if label else {"": 0})

    def counts(self) -> dict[str, float]:
        return {**self.of}

    def family(self, counts: dict[str, float]) -> Metric:
        family = CounterMetricFamily(self._name, self._meaning, labels=self._labels)
        for label, count in counts.items():
            family.add_metric([label], count)
        return family


class _Histogram:
    def __init__(self, name: str, meaning: str, bounds: Sequence[float]) -> None:
        self._name, self._meaning, self._bounds = name, meaning, [*bounds, float("inf")]
        self._buckets, self._sum = [0] * len(self._bounds), 0.0

    def observe(self, value: float) -> None:
        self._buckets[bisect_left(self._bounds, value)] += 1
        self._sum += value

    def counts(self) -> dict[str, float]:
        names = map(floatToGoString, self._bounds)
        return dict(zip(names, accumulate(self._buckets), strict=True)) | {"sum": self._sum}

    def family(self, counts: dict[str, float]) -> Metric:
        *buckets, (_, total) = counts.items()
        return HistogramMetricFamily(self._name, self._meaning, buckets, total)


class _Families(NamedTuple):
    families: list[Metric]

    def collect(self) -> list[Metric]:
        return self.families


class Metrics:
    """The batches' are kept under the batcher's lock, and all others by the event loop."""

    def __init__(self) -> None:
        self.requests = _Counter("te_request_count", "Requests that were read", "method")
        self.successes = _Counter("te_request_success", "Requests that were answered", "method")
        self.failures = _Counter("te_request_failure", "Requests that were not", "err")
        self.duration = _Histogram("te_request_duration", "Seconds for a request", _SECONDS)
        self.tokenization, self.queue, self.inference = (
            _Histogram(f"te_request_{stage}_duration", f"Of those, in {stage}", _SECONDS)
            for stage in STAGES
        )
        self.input_length = _Histogram("te_request_input_length", "Tokens in a text", _SIZES)
        self.batch_size = _Histogram("te_batch_next_size", "Texts in a batch", _SIZES)
        self.batch_tokens = _Histogram("te_batch_next_tokens", "Tokens in a batch", _SIZES)
        self.labels = _Counter("imkern_labels", "Labels and entities that were given", "label")
        self.truncated = _Counter("imkern_truncated_texts", "Texts that were cut")
        self.tokens = _Counter("imkern_tokens", "Tokens that the model read")
        self.unknown = _Counter("imkern_unknown_tokens", "Of those, the tokenizer's unknown one")
        self.reloads = _Counter("imkern_reloads", "Attempts to load the model again", "result")

    def counts(self) -> Counts:
        return [metric.counts() for metric in vars(self).values()]

    def text(self, waiting: int, others: Iterable[Counts] = ()) -> str:
        """With the counts of the server's other processes added."""
        families: list[Metric] = [GaugeMetricFamily("te_queue_size", "Texts that wait", waiting)]
        for metric, total, *rest in zip(vars(self).values(), self.counts(), *others, strict=True):
            for counts in rest:
                total |= {key: total.get(key, 0) + count for key, count in counts.items()}
            families.append(metric.family(total))
        # The library ends a counter's name in _total, which the protocol's dashboards lack.
        return _TOTAL.sub(rb"\1", generate_latest(_Families(families))).decode()
