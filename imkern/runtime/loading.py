"""`imkern.load`, and the same way from a model as it was read to one that may answer."""

import os
from functools import partial
from importlib import import_module
from typing import NoReturn

from imkern.errors import ImkernError, advising_installs
from imkern.runtime import backends
from imkern.runtime.certificates import served
from imkern.runtime.certificates.certificate import Certificate
from imkern.runtime.certificates.stored import certificate_of
from imkern.runtime.engine import check_precision
from imkern.runtime.folders.folder import Folder
from imkern.runtime.predict import sixteen_bits
from imkern.runtime.predict.classifier import Classifier
from imkern.runtime.predict.model import Model
from imkern.runtime.predict.text_model import AnyModel, TextModel
from imkern.runtime.reading import read_model
from imkern.runtime.storage.evidence import Place
from imkern.runtime.storage.files import reading


def as_served(
    model: AnyModel, precision: str | None, backend: str, certificate: Certificate | None
) -> AnyModel:
    """The snapshot by which `load` and every command answer.

    On a GPU, the default precision has 16 bits where that is safe. A repaired model takes them only
    if its certificate was made for them on this card and back end.
    """
    tried = () if precision else sixteen_bits.candidates(model.device)
    if model.encoder.certified:
        tried = tuple(name for name in tried if name in (certificate or {}).get("precisions", ()))
    fast = sixteen_bits.in_16_bits(model, tried, backend)
    if certificate and isinstance(fast, Classifier) and served.uncovered(certificate, fast):
        fast = None
    return fast or model.frozen(precision, backend, graphs=True)


def ready(
    model: TextModel,
    precision: str | None,
    backend: str,
    certificate: Certificate | None,
    *,
    always_rows: bool = False,
) -> tuple[TextModel, str]:
    """`as_served`, with `certificate` checked in it. Also returns how far that check went."""
    if certificate is None:
        return as_served(model, precision, backend, None), served.NOT_CHECKED
    if not isinstance(model, Classifier):
        served.refuse(["The model has no classification head."])
    assert isinstance(model, Classifier)
    served.refuse([*served.mismatches(certificate, model)])
    frozen = as_served(model, precision, backend, certificate)
    return frozen, served.check_rounding(certificate, frozen, always_rows=always_rows)


@advising_installs()
def load(
    path: str | os.PathLike[str],
    precision: str | None = None,
    device: "backends.Device | None" = None,
    *,
    revision: str | None = None,
    max_length: int | None = None,
    backend: str = "auto",
    verify: bool = True,
    evidence: Place = None,
) -> Model:
    """Load a classifier, a reranker, a tagger or an embedder, to answer texts as fast as it can.

    Its saved spelling correction, thresholds, prompts and length limit are applied to every call.

    Args:
        path: A folder or a hub name.
        precision: Of the layers' products: "fp32", "bf16", "int8", on a CPU "int16", or on a GPU
            "fp16". By default, the model's own. On a GPU that becomes 16 bits if a check passes,
            with fp32 for a text that overflows or is near a stored threshold.
        device: By default a GPU, if there is one.
        revision: Of a hub name: a branch, a tag or a commit.
        max_length: In tokens. By default, the saved limit. A tagger reads in windows of it.
        backend: As in `apply`.
        verify: Refuse a repaired model in a setting that its certificate does not cover.
        evidence: The folder with that certificate's rows, if it is not beside the model's.
    """
    check_precision(precision)
    backends.check_name(backend)
    name = os.path.abspath(path) if os.path.isdir(path) else os.fspath(path)
    folder = Folder.open(name, revision)
    with reading(folder, "a model"):
        stamp = folder.stamp()
    model = read_model(folder, place := backends.default_device(device), backend, max_length)
    certificate = certificate_of(folder, evidence) if verify else None
    again = partial(
        load,
        name,
        precision,
        place,
        revision=folder.commit,
        max_length=max_length,
        backend=backend,
        verify=verify,
        evidence=evidence and os.path.abspath(evidence),
    )
    frozen = ready(model, precision, backend, certificate)[0]
    return Model(frozen, partial(_load_again, again, stamp))


class _Forked:
    """Stands for a model where CUDA cannot run. A pool would hang on an error in unpickling."""

    def __getattr__(self, name: str) -> NoReturn:
        if name.startswith("_"):
            raise AttributeError(name)
        raise ImkernError(
            "This model is on a GPU, which a forked process cannot use. Call it in one process, "
            'start the others with "spawn", or load it with device="cpu".'
        )


def _load_again(again: partial[Model], stamp: str) -> Model | _Forked:
    """A pickle holds no weights. With the stamp, a cache of results sees a model that changed."""
    name, _, device = again.args
    if device.startswith("cuda") and import_module("torch").cuda._is_in_bad_fork():
        return _Forked()
    if Folder.open(name, again.keywords["revision"]).stamp() != stamp:
        raise ImkernError(f"The files of {name} have changed since it was loaded. Load it again.")
    return again()
