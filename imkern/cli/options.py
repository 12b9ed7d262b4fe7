"""Options that commands share."""

import argparse
from dataclasses import replace

from imkern.connection.config import CHOICES, IMConfig

DEFAULT_MODEL = "google-bert/bert-base-uncased"
DTYPES = {"fp32": "float32", "bf16": "bfloat16", "fp16": "float16"}
_PRESETS = {
    "default": IMConfig(),
    "paper": IMConfig.paper(),
    "equation9": IMConfig.equation9(),
    "explicit": IMConfig.explicit(),
}
_NUMBERS = {"steps": int, "lr": float, "step_size": float, "tol": float}


def count(text: str) -> int:
    if not text.strip().isdecimal() or int(text) < 1:
        raise argparse.ArgumentTypeError(f"{text!r} must be a whole number, 1 or more")
    return int(text)


def counts(text: str) -> list[int]:
    return [count(part) for part in text.split(",")]


def layers(text: str) -> list[int]:
    return [int(part) for part in text.split(",")]


def add_connection_options(parser: argparse.ArgumentParser) -> None:
    group = parser.add_argument_group(
        "IM connection", "As in IMConfig. They start from a saved IM model's own, or the defaults."
    )
    group.add_argument("--preset", choices=_PRESETS)
    group.add_argument("--layers", type=layers, metavar="N,N", help="counting from 0")
    for name, kind in _NUMBERS.items():
        group.add_argument(f"--{name.replace('_', '-')}", type=kind)
    for name, choices in CHOICES.items():
        group.add_argument(f"--{name}", choices=choices)


def connection_config(args: argparse.Namespace, saved: IMConfig | None) -> IMConfig:
    base = _PRESETS[args.preset] if args.preset else saved or IMConfig()
    given = {name: getattr(args, name) for name in ("layers", *_NUMBERS, *CHOICES)}
    return replace(base, **{name: value for name, value in given.items() if value is not None})
