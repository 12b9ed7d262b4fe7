"""layer="auto": repairing in the layer that holds the rows at the least cost to others."""

from collections.abc import Callable, Sequence

from imkern.runtime.certificates.certificate import Record
from imkern.tools.warp.outcome import Outcome
from imkern.tools.warp.solve.ranking import holds


def in_best_layer(
    scores: Sequence[Record], solve: Callable[[str], Outcome]
) -> tuple[Outcome, Record]:
    """Also returns the record of the choice. `scores` are a ranking.

    A layer that held the sample can still fail on all rows, and then the next such is taken.
    The default is the last resort, since a trial is short and does not preprocess. If none repairs
    all rows, the outcome is the first partial one, or else the first.
    """
    holding = [score["layer"] for score in scores if holds(score)]
    best, passed_over = None, {}
    defaults = [score["layer"] for score in scores if score["default"]]
    for layer in dict.fromkeys([scores[0]["layer"], *holding, *defaults]):
        outcome = solve(layer)
        passed_over[layer] = outcome.name
        if best is None or outcome.worth > best.worth:
            best = outcome
        if outcome.name == "repaired":
            break
        del outcome  # which frees its cached states
    assert best
    del passed_over[best.status.problem.layer]
    tried = [score for score in scores if score["shortfall"] is not None]
    record = {"ranked": len(scores), "tried": tried, "holding": holding}
    return best, record | {"passed_over": passed_over}
