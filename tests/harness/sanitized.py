"""csrc/cpu, built with AddressSanitizer and UBSan, and with AMX in software.

As a pytest plugin, it puts that build behind the `cpu` back end. Python must have been started
with `environment()`.
"""

import hashlib
import subprocess
from dataclasses import replace
from pathlib import Path

from imkern.runtime.compiled import extensions, processor
from imkern.runtime.compiled.native import Command, cxx

SANITIZE = ("-fsanitize=address,undefined", "-fno-sanitize-recover=all")
AMX = '-DIMKERN_EMULATED_AMX="emulated_amx.h"'
INCLUDE = Path(__file__).with_name("include")


def included():
    """The stamp makes a changed header a new build."""
    stamp = hashlib.sha256(b"".join(map(Path.read_bytes, sorted(INCLUDE.iterdir())))).hexdigest()
    return f"-I{INCLUDE}", f"-DSTAMP={stamp}"


def extension(target, plain=extensions.kernels):
    def checked(command):
        return Command(cxx, (*command.flags, *SANITIZE, *included(), "-O0", "-g1", AMX))

    built = plain(target)
    sources = [(source, checked(command)) for source, command in built.sources]
    return replace(built, name="imkern_sanitized", sources=sources, link=checked(built.link))


def preloaded():
    """With the sanitizer's allocator loaded first, every tensor has guard bytes around it."""
    libraries = [
        subprocess.check_output([*cxx(), f"-print-file-name={name}"], text=True).strip()
        for name in ("libasan.so", "libstdc++.so")
    ]
    variables = {"ASAN_OPTIONS": "detect_leaks=0", "CUDA_VISIBLE_DEVICES": ""}
    return variables | {"LD_PRELOAD": " ".join(libraries)}


def environment():
    extension(processor.own_target()).build()
    return preloaded()


def pytest_collection():
    extensions.kernels = extension
    processor.capabilities().update(("amx_int8", "amx_bf16"))


def pytest_terminal_summary(terminalreporter):
    if processor.library().__name__ == "imkern_sanitized":
        terminalreporter.line("The kernels ran with the sanitizers.")
