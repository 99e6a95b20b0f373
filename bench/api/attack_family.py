"""The declaration of the search methods that an aware attack combines."""

from collections.abc import Sequence
from dataclasses import KW_ONLY, dataclass

from ..core.errors import InputError
from ..core.names import GENERAL_CHECK_NAMES, NAME_PATTERN


@dataclass(frozen=True)
class Family:
    """One search method of a `CheckedAttack`, with what the soundness checks expect of it.

    The strongest family must defeat the detector more often as the budget grows, and on 90% of the images
    without a budget. Every other family has a check of its own name: it must not outperform the strongest.
    """

    name: str
    """The value of `context.only` that selects this family, and the prefix of its metrics in `curves.csv`."""
    _: KW_ONLY
    strongest: bool = False
    """Whether this family is expected to defeat the detector most often. Exactly one family is."""
    aware: bool = True
    """Whether this family queries the detector. If not, `context.defence` is None when it runs alone."""


def validate_families(families: Sequence[Family]) -> None:
    """Raise `InputError` unless `families` have valid, distinct names, and exactly one is the strongest."""
    if not isinstance(families, Sequence) or not all(isinstance(family, Family) for family in families):
        raise InputError(f"families must be a sequence of bench.Family, got {families!r}")
    names = [family.name for family in families]
    if len(set(names) - set(GENERAL_CHECK_NAMES)) < len(names) or not all(map(NAME_PATTERN.fullmatch, names)):
        raise InputError(
            "family names must be distinct, consist of letters, digits, _, + and -, and be none of "
            f"{', '.join(GENERAL_CHECK_NAMES)}; got {names}"
        )
    if [family.aware for family in families if family.strongest] != [True]:
        raise InputError(f"exactly one family must have strongest=True, and it must be aware; got {families}")
