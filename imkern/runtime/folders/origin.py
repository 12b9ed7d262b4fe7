"""Which folders a live model may have been loaded from."""

import os
from typing import TYPE_CHECKING

from imkern.errors import ImkernError
from imkern.runtime.folders.folder import ADAPTER_CONFIG, CONFIG, Folder

if TYPE_CHECKING:
    from transformers import PreTrainedModel

ORIGIN = "_imkern_origin"
"""imkern's loaders set this attribute to the folder's `address`, or to None if it had no repair."""


def origins(model: "PreTrainedModel") -> list[Folder]:
    """transformers records a model's name but not its commit, so any cached one may be meant."""
    if ORIGIN in vars(model):
        addresses = [vars(model)[ORIGIN]]
    elif not (name := model.name_or_path) or os.path.isdir(name):
        addresses = [name and {"name": name}]
    else:
        from imkern.runtime.folders.hub import cached_addresses

        addresses = cached_addresses(name)
    found = [Folder.open(**address) for address in addresses if address]
    found = [folder for folder in found if folder.file(CONFIG) or folder.file(ADAPTER_CONFIG)]
    if not found and (any(addresses) or not addresses):
        raise ImkernError("its files are neither in that folder nor in the usual cache.")
    return found
