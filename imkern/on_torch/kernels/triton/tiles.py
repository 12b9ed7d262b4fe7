"""Tile sizes, from the table beside this file."""

import tomllib
from pathlib import Path
from typing import Any

PATH = Path(__file__).with_suffix(".toml")
TABLE = tomllib.loads(PATH.read_text(encoding="utf-8"))


def size_of(tokens: int) -> str:
    """Each size has tiles, and a timing, of its own."""
    return next((f"up to {most}" for most in (128, 256, 512, 1536) if tokens <= most), "large")


def tiles(name: str, architecture: int) -> list[tuple[Any, ...]]:
    """The candidates. Where nothing is timed, the first is taken."""
    found = TABLE.get(f"sm_{architecture}", {}).get(name) or TABLE["default"][name]
    return [tuple(sizes) for sizes in found]
