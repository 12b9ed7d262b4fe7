"""Puts csrc into the wheel as data. It is compiled on first use, so this needs no torch."""

import shutil
from pathlib import Path

from setuptools import find_packages, setup
from setuptools.command.build_py import build_py


class BuildWithSources(build_py):
    def run(self) -> None:
        super().run()
        if not self.editable_mode:
            target = Path(self.build_lib, "imkern", "csrc")
            shutil.rmtree(target, ignore_errors=True)
            shutil.copytree("csrc", target)


setup(
    packages=find_packages(include=["imkern", "imkern.*"]),
    package_data={"imkern": ["py.typed", "**/*.txt", "**/*.toml"]},
    cmdclass={"build_py": BuildWithSources},
)
