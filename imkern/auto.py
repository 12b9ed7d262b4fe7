"""Importing this lets the Auto classes, peft and their tools load IM models, and spelling."""

from imkern.errors import advising_installs

with advising_installs():
    from transformers import CONFIG_MAPPING

    from imkern.on_transformers import adapters, hooks, patch, spelling
    from imkern.runtime.folders.families import FAMILIES

__all__: list[str] = []

for _family in FAMILIES:
    if _family in CONFIG_MAPPING:  # the newest are not in every version of transformers
        patch.install(_family)
spelling.install()
if hooks.has_peft():
    adapters.install()
