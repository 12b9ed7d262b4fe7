"""Early stopping for a solve that has stalled."""

import math


class Patience:
    """A solve has stalled if `turns` turns have not cut its shortfall to `share` of what it was."""

    def __init__(self, turns: int, share: float) -> None:
        self._turns, self._share = turns, share
        self._reference, self._waited = math.inf, 0

    @property
    def stalled(self) -> bool:
        return self._waited >= self._turns

    def record(self, shortfall: float) -> None:
        self._waited += 1
        if shortfall < self._share * self._reference:
            self._reference, self._waited = shortfall, 0

    def reset(self) -> None:
        """Call it when rows are added, since earlier shortfalls then cannot be compared."""
        self._reference = math.inf
