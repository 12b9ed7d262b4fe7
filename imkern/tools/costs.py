"""How much accuracy a hardening or a repair may cost."""

import math
from numbers import Real

from imkern.errors import ImkernError

# In points, by whether the rows have labels. Without them, any changed answer is a cost.
COSTS = {True: 1.0, False: 3.0}


def check_max_cost(cost: object) -> None:
    if cost is not None and not (isinstance(cost, Real) and 0 <= float(cost) < math.inf):
        raise ImkernError(f"max_cost={cost!r} must be a number of points, 0 or more.")
