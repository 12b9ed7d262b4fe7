"""Figures, drawn with no display."""

from collections.abc import Iterator
from contextlib import contextmanager
from pathlib import Path
from typing import Any

from imkern.errors import ImkernError
from imkern.runtime.storage.files import staged


def check_kind(path: Path) -> None:
    if path.suffix.lower() not in (".png", ".svg", ".pdf"):
        raise ImkernError(f"--plot {path} must end in .png, .svg or .pdf.")


@contextmanager
def figure(path: Path, rows: int = 1, columns: int = 1, height: float = 3.6) -> Iterator[Any]:
    """Yields a list of axes, and saves them in the format of `path`'s suffix."""
    import matplotlib
    from matplotlib.figure import Figure

    style: Any = {
        "text.parse_math": False,  # a user's "$" is a dollar
        "svg.fonttype": "none",
        "svg.hashsalt": "imkern",
        "font.size": 9,
        "axes.spines.top": False,
        "axes.spines.right": False,
        "legend.frameon": False,
    }
    with matplotlib.rc_context(style):
        drawing = Figure(figsize=(2 + 4 * columns, height * rows), layout="constrained")
        yield list(drawing.subplots(rows, columns, squeeze=False).flat)
        kind = path.suffix[1:].lower()
        with staged(path) as draft:
            blank = {"Date": None, "Creator": None} if kind == "svg" else None
            drawing.savefig(draft, format=kind, dpi=130, metadata=blank)


def logarithmic(axes: Any, name: str = "y") -> None:
    """Gives the x or y axis a logarithmic scale, with plain numbers on its ticks."""
    from matplotlib.ticker import LogLocator, NullFormatter

    axes.set(**{f"{name}scale": "log"})
    axis = getattr(axes, f"{name}axis")
    low, high = sorted(axis.get_view_interval())
    axis.set_major_locator(LogLocator(subs=(1, 2, 5) if high < 300 * low else (1,)))
    axis.set_major_formatter("{x:g}")
    axis.set_minor_formatter(NullFormatter())
