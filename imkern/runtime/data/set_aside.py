"""Rows that no training sees, so that a model can be judged on them later.

A text's checksum decides whether it is set aside. A model's config therefore needs only the share,
and holds nothing of the rows. Stored models depend on this rule, so changing it needs a new format.
"""

import hashlib
from collections.abc import Mapping
from typing import Any

from imkern.errors import ImkernError
from imkern.runtime.data.rows import Text
from imkern.runtime.storage.formats import check_format

KEY, FORMAT = "imkern_set_aside", 1
_SHARE, _MOST_ROWS, _FEWEST_ROWS = 0.2, 2000, 500


def default_share(rows: int) -> float:
    """Fewer rows are too precious, and too few of them would say little."""
    return round(min(_SHARE, _MOST_ROWS / rows), 6) if rows >= _FEWEST_ROWS else 0.0


def is_set_aside(text: Text, share: float) -> bool:
    """Letter case and spacing do not count, so a row that was saved another way stays aside."""
    plain = "\n".join("".join(part.casefold().split()) for part in text)
    return int.from_bytes(hashlib.sha256(plain.encode()).digest()[:4]) < share * 2**32


def recorded_share(config: Any) -> float | None:
    """None if `imkern train` has not said. A share of 0 means that it may have seen any row."""
    if (record := getattr(config, KEY, None)) is None:
        return None
    fields, what = record if isinstance(record, Mapping) else {}, f"The config's {KEY}"
    check_format(fields.get("format"), FORMAT, what)
    if not (isinstance(share := fields.get("share"), float) and 0 <= share < 1):
        raise ImkernError(f"{what} is damaged: it needs a share from 0 to 1.")
    return share


def record_share(config: Any, share: float) -> None:
    """A row stays unseen only if every training of this model has set it aside."""
    earlier = recorded_share(config)
    share = share if earlier is None else min(share, earlier)
    setattr(config, KEY, {"format": FORMAT, "share": share})
