"""Tile sizes for 16-bit operands, from the table beside this file."""

import tomllib
from pathlib import Path

PATH = Path(__file__).with_suffix(".toml")
TABLE = tomllib.loads(PATH.read_text(encoding="utf-8"))


def tile(name: str, architecture: int) -> list[int]:
    sizes: list[int] = TABLE.get(f"sm_{architecture}", {}).get(name) or TABLE["default"][name]
    return sizes
