"""Finding a model's earlier repairs, so that the next one guards their rows too."""

from dataclasses import dataclass, field, replace

from transformers import PreTrainedModel

from imkern.errors import ImkernError
from imkern.on_transformers.live import live_head
from imkern.runtime.certificates.certificate import FILE, Certificate, misfit
from imkern.runtime.certificates.fingerprint import fingerprints
from imkern.runtime.certificates.stored import folder_of, published, with_rows
from imkern.runtime.folders.folder import PATCH, Folder
from imkern.runtime.storage.evidence import Place
from imkern.tools.warp.folder import saved_patches
from imkern.tools.warp.patch import Patch, applied_patches

DROPPING = "--drop-guards, or drop_guards=True in Python, goes on without them."


@dataclass(frozen=True)
class History:
    certificate: Certificate | None = None  # with the rows to guard
    patches: list[Patch] = field(default_factory=list)  # all that are known, oldest first
    notices: list[str] = field(default_factory=list)

    def for_other_weights(self) -> "History":
        """Without the rows' floors, which were shares of the gaps that the old weights gave."""
        if self.certificate is None:
            return self
        rows = [row | {"floor": None} for row in self.certificate["rows"]]
        return replace(self, certificate=self.certificate | {"rows": rows})


def history_of(
    model: PreTrainedModel, evidence: Place, drop_guards: bool, folder: Folder | None = None
) -> History:
    """Raises if an earlier repair's rows cannot be guarded, unless `drop_guards` is set.

    `folder` is the one that the model was loaded from, if the caller has opened it.
    """

    def dropped(reason: str) -> History:
        if not drop_guards:
            raise ImkernError(f"An earlier repair's rows cannot be guarded. {reason} {DROPPING}")
        return History(None, patches, [f"An earlier repair's rows are not guarded. {reason}"])

    applied = applied_patches(model)
    patches, notices = [patch for _, patch in applied if patch], []
    # Each certificate has the fingerprint of its weights. That of a patch alone is unknown.
    known: list[tuple[str | None, Certificate | None]] = []
    unreadable = f"Its patch came without a readable {FILE}."
    try:
        folder = folder or folder_of(model)
    except ImkernError as error:
        known, unreadable = [(None, None)], str(error)
    if folder and folder.file(PATCH):
        try:
            saved = saved_patches(folder, evidence)
            known += [(patch.repaired_fingerprint, patch._certificate) for patch in saved[:-1]]
            patches = saved + patches
        except (OSError, ImkernError) as error:
            notices.append(f"The earlier repairs cannot be reverted from here: {error}")
    if folder and (certificate := published(folder)):
        known.append((certificate["fingerprint"], certificate))
    elif folder and folder.file(PATCH):
        known.append((None, None))
    known += [(after, patch._certificate if patch else None) for after, patch in applied]
    if not known:
        if evidence is not None:
            raise ImkernError(f"This model has no certificate, so {evidence} is not its evidence.")
        return History()

    (now,) = fingerprints(model)
    matching = [certificate for after, certificate in known if after in (now, None)]
    if not matching and patches and patches[0].base_fingerprint == now and not patches[0]._inherits:
        return History()  # every repair has been reverted
    if not matching and drop_guards:
        return dropped("The weights or their dtype have changed.")
    if not (certificate := next(filter(None, reversed(matching or [known[-1][1]])), None)):
        return dropped(unreadable)
    if "rows" not in (certificate := with_rows(certificate, folder or "", evidence)):
        return dropped("Its evidence is not at hand. Name it with --evidence, or evidence=.")
    if reason := misfit(certificate, live_head(model), by_name=not matching):
        return dropped(reason)
    if matching:
        return History(certificate, patches, notices)
    notice = "The weights or their dtype have changed, so the certified rows are repaired again."
    return History(certificate, patches, [notice]).for_other_weights()
