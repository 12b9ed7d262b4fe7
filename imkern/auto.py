"""Importing this lets the Auto classes, peft and the tools built on them load IM models."""

from imkern.models import adapters, auto_classes, hooks
from imkern.models.families import FAMILIES

__all__: list[str] = []

for _family in FAMILIES:
    auto_classes.register(_family)
if hooks.has_peft():
    adapters.install()
