"""Puts csrc into a wheel, with its builds for CPUs. An editable install compiles on first use."""

import os
import shutil
import sys
from pathlib import Path

from setuptools import Distribution, find_packages, setup
from setuptools.command.build_py import build_py
from setuptools.errors import CompileError

sys.path.insert(0, str(Path(__file__).parent))

from imkern.errors import UnavailableError
from imkern.runtime.compiled import extensions, native

_GO_ON = "IMKERN_ALLOW_UNCOMPILED"


class Native(Distribution):
    def has_ext_modules(self) -> bool:  # which tags the wheel with this Python and platform
        return True


class BuildWithKernels(build_py):
    def run(self) -> None:
        super().run()
        if self.editable_mode:
            return
        package = Path(self.build_lib, "imkern")
        for folder in "csrc", native.PREBUILT.name:
            shutil.rmtree(package / folder, ignore_errors=True)
        shutil.copytree("csrc", package / "csrc")
        (prebuilt := package / native.PREBUILT.name).mkdir()
        os.environ.setdefault("IMKERN_CACHE", self.get_finalized_command("build").build_temp)
        for extension in extensions.for_wheel():
            try:
                library = extension.build()
            except UnavailableError as error:
                if os.environ.get(_GO_ON) != "1":
                    raise CompileError(
                        f"{extension.name} cannot be compiled: {error}\nTo go on without it, set "
                        f"{_GO_ON}=1. imkern then compiles it on first use, or warns and is slower."
                    ) from error
                self.warn(f"The wheel lacks {extension.name}, since {error}")
                continue
            shutil.copy(library, prebuilt)


setup(
    packages=find_packages(include=["imkern", "imkern.*"]),
    package_data={"imkern": ["py.typed", "**/*.txt", "**/*.toml"]},
    cmdclass={"build_py": BuildWithKernels},
    distclass=Native,
)
