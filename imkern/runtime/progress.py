"""Progress bars, on standard error."""

import sys
from typing import Any

from tqdm import tqdm

_LOG_SECONDS = 30


class _Logged(tqdm):  # type: ignore[misc]
    """A log cannot take a line back, so it gets a whole one now and then."""

    _last_line = 0.0

    def display(self, msg: str | None = None, pos: int | None = None) -> bool:
        if msg is None and (now := self.format_dict["elapsed"]) >= self._last_line + _LOG_SECONDS:
            self._last_line = now
            print(self, file=self.fp, flush=True)
        return False

    def clear(self, nolock: bool = False) -> None:
        """There is no line to clear."""


def progress_bar(title: str, total: int | None = None, unit: str = "row", **options: Any) -> Any:
    """`options` are tqdm's. In a terminal, the bar goes away when it is closed."""
    kind, width = (tqdm, None) if sys.stderr.isatty() else (_Logged, 0)
    return kind(desc=title, total=total, unit=unit, leave=False, ncols=width, **options)
