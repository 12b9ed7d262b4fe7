"""Whether a certificate holds in the model that is about to answer."""

import shlex
import warnings
from collections.abc import Iterator

from imkern.errors import ImkernError
from imkern.runtime import display
from imkern.runtime.arrays import as_dtype
from imkern.runtime.certificates.certificate import Certificate, dtype_name, misfit, unrecorded
from imkern.runtime.certificates.conditions import conditions_of, differences
from imkern.runtime.certificates.fingerprint import fingerprints
from imkern.runtime.engine.frozen import instructions, own_precision
from imkern.runtime.folders import record
from imkern.runtime.folders.checkpoint import Checkpoint
from imkern.runtime.predict.classifier import Classifier

VERIFIED, FINGERPRINT_ONLY, NOT_CHECKED = "verified", "fingerprint only", "not checked"
OTHER_WEIGHTS = "The weights or the IM settings are not those that were certified."
WITHOUT_EVIDENCE = (
    "The evidence is not at hand, so only the fingerprint was checked: the weights, and the "
    "settings that the certificate records. No row was run. --evidence names its folder."
)


def failure(problems: list[str]) -> str:
    return "The certificate does not hold:\n  " + display.some(
        [*map(display.printable, problems)], 20, "\n  "
    )


def refuse(problems: list[str], advice: str = "") -> None:
    if problems:
        raise ImkernError(
            f"{failure(problems)}\n{advice}To go on without its guarantees, add --no-verify "
            "(in Python, verify=False)."
        )


def mismatches(certificate: Certificate, classifier: Classifier) -> Iterator[str]:
    """How a model, as it was loaded, differs from the certified one. No row is run."""
    if (dtype := dtype_name(classifier.model)) != certificate["dtype"]:
        yield f"The model is in {dtype}, not {certificate['dtype']}."
    if fingerprints(classifier.model) != [certificate["fingerprint"]]:
        yield OTHER_WEIGHTS
    if classifier.max_length != (length := certificate["max_length"]):
        yield f"The certificate is for --max-length {length}, not {classifier.max_length}."
    if problem := misfit(certificate, classifier.head):
        yield problem
    if "conditions" in certificate:
        yield from differences(certificate["conditions"], conditions_of(classifier))


def is_fusable(classifier: Classifier) -> bool:
    if isinstance(classifier.model, Checkpoint):
        return True
    from imkern.on_transformers import optimized  # slow to import, and a checkpoint does without

    return optimized.is_fusable(classifier.model)


def default_precision(classifier: Classifier, backend: str) -> str | None:
    """That in which it is served, if that has a name."""
    return own_precision(classifier.model.dtype, backend, classifier.model.device)


def _precision(frozen: Classifier) -> str | None:
    if (engine := frozen.runner.engine) is None:
        return None
    return frozen.runner.precision or default_precision(frozen, engine.backend)


def arithmetic(frozen: Classifier) -> dict[str, str]:
    """A snapshot's precision, with what really multiplies in it. Empty if that has no name."""
    if not ((engine := frozen.runner.engine) and (name := _precision(frozen))):
        return {}
    return {name: instructions(name, engine.backend, frozen.device, frozen.model.config.model_type)}


def cushion_covers_fp32(classifier: Classifier) -> bool:
    """Whether any other fp32 road stays within the cushion. IM connections may amplify rounding."""
    model = classifier.model
    return as_dtype(model.dtype).in_numpy.itemsize >= 4 and not hasattr(model.config, record.KEY)


def uncovered(certificate: Certificate, frozen: Classifier) -> str | None:
    """Why only its rows can tell whether it holds in this result of `Classifier.frozen`."""
    model, name = frozen.model, _precision(frozen)
    if "conditions" not in certificate:
        return "It is from an earlier release, which recorded no tokenizer."
    if not frozen.runner.engine or (name is None and as_dtype(model.dtype).in_numpy.itemsize > 4):
        return None
    made = certificate["precisions"].get(name)
    if name == "fp32" and (made or cushion_covers_fp32(frozen)):
        return None
    if name is None or made is None:
        return f"It was not made for {name or dtype_name(model)} products."
    here = arithmetic(frozen)[name]
    return None if here == made else f"It was made for {name} with {made}, and this is {here}."


def renewal(name: object, precision: str) -> str:
    return (
        f"To certify its rows for {precision} here, run `imkern repair {shlex.quote(str(name))} "
        f"--precision {precision} --out NEW`, and use that folder."
    )


def without_rows(reason: str | None) -> list[str]:
    return (
        [f"{reason} Only the evidence can show that it holds: give --evidence."] if reason else []
    )


def check_rounding(certificate: Certificate, frozen: Classifier, *, always_rows: bool) -> str:
    """Raises unless it holds in this snapshot of its model. Returns how far that was checked.

    The rows run if they are at hand, and `always_rows` or the setting calls for it.
    """
    runner, name = frozen.runner, _precision(frozen)
    reason, doubt = uncovered(certificate, frozen), unrecorded(certificate, frozen)
    made = certificate.get("precisions", {})
    same = runner.engine and arithmetic(frozen).items() <= made.items()
    if not (doubt or same) and hasattr(frozen.model.config, record.KEY):
        doubt = "The certificate is for other rounding, which IM connections may amplify."
    if "rows" not in certificate:
        refuse(without_rows(reason))
        if doubt:
            warnings.warn(without_rows(doubt)[0], stacklevel=1)
    elif reason or doubt or always_rows:
        from imkern.runtime.certificates.margins import Margins  # slow to import

        margins = Margins(certificate, frozen)
        margins.run(frozen, f" in the served {runner.precision or 'model'}")
        advice = f"{renewal(frozen.model.name_or_path, name)}\n" if name else ""
        refuse(margins.problems, advice)
        return VERIFIED
    return FINGERPRINT_ONLY
