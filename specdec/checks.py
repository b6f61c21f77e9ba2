"""Validation of settings. A field's type says what it may hold, and `check_fields` holds a dataclass to its types."""

import math
from collections.abc import Callable, Sequence
from functools import cache
from numbers import Integral, Real
from types import NoneType, UnionType
from typing import Annotated, Any, Literal, NamedTuple, Union, get_args, get_origin, get_type_hints

from specdec.errors import SpecDecError, unknown


class Check(NamedTuple):
    accepts: Callable[[Any], bool]
    expected: str  # completes "it must be ..."
    choices: Sequence[str] = ()


def one_of(kind: str, choices: Sequence[str]) -> Check:
    """For `Annotated[str, one_of("optimiser", OPTIMISERS)]`."""
    return Check(choices.__contains__, kind, choices)


Whole = Annotated[int, Check(lambda n: n >= 0, "a whole number of at least 0")]
Count = Annotated[int, Check(lambda n: n >= 1, "a whole number of at least 1")]
Finite = Annotated[float, Check(lambda x: abs(x) < math.inf, "a finite number")]
NonNegative = Annotated[float, Check(lambda x: x >= 0, "a number of at least 0")]
Positive = Annotated[float, Check(lambda x: 0 < x < math.inf, "a number above 0")]
Probability = Annotated[float, Check(lambda x: 0 <= x <= 1, "a number from 0 to 1")]
Rate = Annotated[float, Check(lambda x: 0 <= x < 1, "a number of at least 0 and below 1")]
Share = Annotated[float, Check(lambda x: 0 < x <= 1, "a number above 0 and at most 1")]

_PLAIN = {
    bool: Check(lambda value: isinstance(value, bool), "true or false"),
    int: Check(lambda value: isinstance(value, Integral) and not isinstance(value, bool), "a whole number"),
    float: Check(lambda value: isinstance(value, Real) and not isinstance(value, bool), "a number"),
    str: Check(lambda value: isinstance(value, str), "text"),
    NoneType: Check(lambda value: value is None, ""),
}
_ANYTHING = Check(lambda _: True, "")


def check_fields(settings: Any, prefix: str = "") -> None:
    """Refuse the first field of a dataclass that its type rules out. Messages put `prefix` before its name."""
    for name, check in _checks(type(settings)).items():  # type: ignore[arg-type]
        _enforce(check, prefix + name, getattr(settings, name))


def check_value(name: str, value: Any, kind: Any) -> None:
    _enforce(_check(kind), name, value)


def _enforce(check: Check, name: str, value: Any) -> None:
    if not check.accepts(value):
        if check.choices:
            raise unknown(check.expected, value, check.choices)
        raise SpecDecError(f"{name} must be {check.expected}, not {value!r:.80}.")


@cache
def _checks(settings: type) -> dict[str, Check]:
    return {name: _check(kind) for name, kind in get_type_hints(settings, include_extras=True).items()}


def _check(kind: Any) -> Check:
    origin, parts = get_origin(kind), get_args(kind)
    if origin is Annotated:
        base, own = _check(parts[0]), parts[1]
        return own._replace(accepts=lambda value: base.accepts(value) and own.accepts(value))
    if origin is Literal:
        return Check(lambda value: isinstance(value, str) and value in parts, " or ".join(f'"{n}"' for n in parts))
    if origin in (Union, UnionType):
        checks = [_check(part) for part in parts]
        expected = " or ".join(check.expected for check in checks if check.expected)
        return Check(lambda value: any(check.accepts(value) for check in checks), expected, checks[0].choices)
    if origin in (list, Sequence):
        item = _check(parts[0])
        expected = f"a list, each item {item.expected}" if item.expected and not item.choices else "a list"
        return Check(lambda value: isinstance(value, list | tuple | range) and all(map(item.accepts, value)), expected)
    return _PLAIN.get(kind, _ANYTHING)
