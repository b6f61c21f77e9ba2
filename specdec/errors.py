"""The one exception that users are meant to see."""

import difflib
from collections.abc import Iterable


class SpecDecError(Exception):
    """Something the user can put right. The message names the cause and the remedy."""


def unknown(kind: str, name: object, choices: Iterable[str]) -> SpecDecError:
    """The error for a name that is not among `choices`: it offers the nearest, or else lists them all."""
    choices = list(choices)
    nearest = difflib.get_close_matches(str(name), choices, n=1)
    remedy = f"Did you mean {nearest[0]!r}?" if nearest else f"Choose from: {', '.join(choices)}."
    return SpecDecError(f"Unknown {kind} {name!r}. {remedy}")
