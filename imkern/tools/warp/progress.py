"""A repair's progress bar, and the time that each stage takes."""

import math
import sys
import time
from collections import deque
from typing import Self

from tqdm import tqdm

from imkern.runtime.progress import progress_bar

_RECENT = 12  # the time left is estimated from this many reports


class Progress:
    """Within `with`, each stage lasts until the next."""

    def __init__(self, shown: bool = True) -> None:
        self._shown = shown
        self.seconds: dict[str, float] = {}
        self._stage, self._start = "prepare", time.perf_counter()
        self._bar = tqdm(disable=True)
        self._reports: deque[tuple[float, int]] = deque(maxlen=_RECENT)

    def __enter__(self) -> Self:
        return self

    def __exit__(self, *_: object) -> None:
        self.stage("")

    def stage(self, name: str, total: int = 0) -> None:
        self._bar.close()
        now = time.perf_counter()
        self.seconds[self._stage] = self.seconds.get(self._stage, 0) + now - self._start
        self._stage, self._start = name, now
        hidden = not (self._shown and total)
        self._bar = progress_bar(name.capitalize(), total, disable=hidden)
        self._reports.clear()

    def advance(self, rows: int) -> None:
        self._bar.update(rows)

    def note(self, message: str) -> None:
        if self._shown:
            tqdm.write(message, sys.stderr)

    def unmet(self, rows: int) -> None:
        """The time left assumes that the number of unmet rows falls exponentially."""
        self._reports.append((now := time.perf_counter(), rows))
        (then, before), left = self._reports[0], "?"
        if rows < before:
            rate = math.log((1 + before) / (1 + rows)) / (now - then)
            left = tqdm.format_interval(math.log(1 + rows) / rate)
        self._bar.bar_format = f"{{desc}}: {rows:,} of {{total:,}} rows unmet [{{elapsed}}<{left}]"
        self._bar.refresh()
