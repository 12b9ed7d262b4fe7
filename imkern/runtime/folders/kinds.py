"""What kind of model a folder holds."""

import re
from collections.abc import Iterable, Sequence

from imkern.runtime.folders import record
from imkern.runtime.folders.config import config_fields, read_config
from imkern.runtime.folders.folder import ADAPTER_CONFIG, MODULES, Folder
from imkern.runtime.folders.weights import read_weights

# Early classifiers still name the head that they were pretrained with. Their weights decide.
_OTHER_HEAD = re.compile(r"For(?!MaskedLM|CausalLM|PreTraining)[A-Z]")
_HEAD = re.compile(r"(_orig_mod\.)?(classifier|score|classification_head|logits_proj)\.")


def is_im_model(folder: Folder) -> bool:
    """Whether it has IM settings, which only imkern's loaders follow."""
    if (adapter := folder.json(ADAPTER_CONFIG)) is not None:
        return record.ADAPTER_KEY in adapter
    return record.names_connections(config_fields(folder))


def is_tagger(architectures: Iterable[str]) -> bool:
    return any(kind.endswith("ForTokenClassification") for kind in architectures)


def other_head(architectures: Sequence[str], tagger: bool) -> str | None:
    """The saved class, if its head is neither the wanted one nor that of pretraining."""
    own = "TokenClassification" if tagger else "SequenceClassification"
    if any(own in kind for kind in architectures):
        return None
    return next(filter(_OTHER_HEAD.search, architectures), None)


def has_no_head(folder: Folder) -> bool:
    """Whether it was saved as an encoder alone, or with the head that it was pretrained with."""
    if folder.file(ADAPTER_CONFIG):
        return False
    if any(map(_OTHER_HEAD.search, read_config(folder)[0].architectures or ())):
        return False
    return bool(folder.file(MODULES)) or not any(map(_HEAD.match, read_weights(folder)))
