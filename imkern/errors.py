"""How imkern reports a user's mistake, and a fallback."""

import warnings
from collections.abc import Iterator
from contextlib import contextmanager

_EXTRAS = {  # by the start of a package's name
    "onnx": "[onnx]",
    "openvino": "[openvino]",
    "nncf": "[openvino]",
    "sentence_transformers": "[sentence-transformers]",
}


class ImkernError(ValueError):
    """An argument, a file or a model that imkern cannot use. The message says what to do."""


class UnavailableError(RuntimeError):
    """A back end, or other native code, cannot run here."""


class MissingPackageError(ImkernError, ImportError):
    """What was asked for needs more than is installed."""


@contextmanager
def advising_installs() -> Iterator[None]:
    """Turns the failed import of a package into advice. Each way into imkern is wrapped in it."""
    try:
        yield
    except ModuleNotFoundError as error:
        package = (error.name or "imkern").partition(".")[0]
        if package == "imkern":
            raise
        extra = next((extra for start, extra in _EXTRAS.items() if package.startswith(start)), "")
        raise MissingPackageError(
            f"This needs {package}, which is not installed. In imkern's source folder, run: "
            f'pip install ".{extra}"'
        ) from None


def warn_slower(problem: str) -> None:
    warnings.warn(f"{problem}. The result is right, but slower.", RuntimeWarning, stacklevel=1)
