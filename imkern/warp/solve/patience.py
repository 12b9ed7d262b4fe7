"""When a solve has stalled."""

import math


class Patience:
    """It runs out after `turns` that together leave `share` of the shortfall, or more."""

    def __init__(self, turns: int, share: float) -> None:
        self._turns, self._share = turns, share
        self._mark, self._waited = math.inf, 0

    def __bool__(self) -> bool:
        return self._waited < self._turns

    def note(self, shortfall: float) -> None:
        self._waited += 1
        if shortfall < self._share * self._mark:
            self._mark, self._waited = shortfall, 0

    def forget(self) -> None:
        """The next shortfall is of more rows, and cannot be compared."""
        self._mark = math.inf
