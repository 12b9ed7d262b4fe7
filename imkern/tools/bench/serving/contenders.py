"""The runtimes and precisions in which a model is timed."""

from collections.abc import Callable, Sequence
from contextlib import ExitStack

from imkern.errors import ImkernError
from imkern.runtime import backends
from imkern.runtime.arrays import as_dtype
from imkern.runtime.compiled.processor import native_instructions
from imkern.runtime.engine import GPU_PRECISIONS, PRECISIONS
from imkern.runtime.folders.families import UnfusableError
from imkern.runtime.folders.folder import Folder
from imkern.runtime.predict.text_model import TextModel
from imkern.tools.bench.serving import OURS, RIVALS
from imkern.tools.bench.serving.sweep import Contender
from imkern.tools.bench.serving.traffic import Traffic


def _usual_precisions(device: str, backend: str) -> list[str]:
    """Those for which this machine has instructions. An emulated one is never the fastest."""
    if backends.resolve(backend, device) != "cpu":
        return ["fp32"] if device == "cpu" else [*GPU_PRECISIONS]
    return [name for name in PRECISIONS if name == "fp32" or native_instructions(name)]


class Field:
    """Those that can answer for one model, in the chosen precisions or else in the usual ones."""

    def __init__(self, model: TextModel, backend: str, chosen: Sequence[str] | None) -> None:
        self._chosen, self._precisions = chosen, chosen or _usual_precisions(model.device, backend)
        self.left_out: dict[str, str] = {}  # why imkern refused each of the usual precisions
        self.reference, self.exact, self._is_covered = model, "fp32", True
        try:
            self.reference = model.snapshot("fp32", backend)
        except UnfusableError:  # transformers then runs it as it was saved
            self.exact, self._is_covered = as_dtype(model.model.dtype).value, False

    def ours(self, serve: Callable[[str | None], TextModel]) -> list[Contender]:
        """`serve` may refuse a precision, as for a certificate that does not hold in it."""
        if not (self._is_covered or self._chosen):
            return [Contender.of(OURS, self.exact, serve(None))]
        found = []
        for precision in self._precisions:
            try:
                found.append(Contender.of(OURS, precision, serve(precision)))
            except ImkernError as error:
                self.left_out[precision] = str(error)
                if self._chosen or len(self.left_out) == len(self._precisions):
                    raise
        return found

    def rivals(
        self, runtimes: Sequence[str], folder: Folder, traffic: Traffic, files: ExitStack
    ) -> list[Contender]:
        """Each takes those of the precisions that it has. `files` holds their graphs."""
        if not runtimes:
            return []
        from imkern.tools.bench.serving.rivals import Rivals  # which needs torch

        shared = {name: [p for p in self._precisions if p in RIVALS[name]] for name in runtimes}
        for name in runtimes:
            if not shared[name]:
                own = ", ".join(RIVALS[name])
                raise ImkernError(f"{name} is timed in {own}. Add one of those to --precision.")
        rivals = Rivals(folder, self.reference, traffic, files)
        return [contender for name in runtimes for contender in rivals.entered(name, shared[name])]
