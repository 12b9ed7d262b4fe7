"""How far an attack goes."""

from imkern.errors import ImkernError

ROWS = 300
MAX_CHANGES = 3  # words of a row
QUERIES = 100  # for each row and kind. Up to half of them rank its words.
FALSE_POSITIVES = 0.01  # of the honest rows, for a flagged class
_MOST = 100_000


def check_limits(attacked: int, certified: int, queries: int) -> None:
    given = ("attack", attacked, 0), ("certify", certified, 0), ("queries", queries, 2)
    for name, value, least in given:
        if type(value) is not int or not least <= value <= _MOST:
            raise ImkernError(f"--{name} {value!r} must be from {least} to {_MOST:,}.")


def check_rate(false_positives: object) -> None:
    if not (isinstance(false_positives, float) and 0 < false_positives < 0.5):
        raise ImkernError(
            f"--false-positives {false_positives!r} must be a share above 0 and below 0.5, such as "
            "0.01 or 1%."
        )
