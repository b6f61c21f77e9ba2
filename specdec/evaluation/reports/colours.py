"""The colour and marker of each system, which are the same in every plot and on the report's page."""

from collections.abc import Iterable, Mapping
from itertools import cycle
from typing import NamedTuple


class Look(NamedTuple):
    colour: str
    marker: str  # so that series differ in more than colour


_BUILT_IN = {
    "greedy": Look("#6b7280", "o"),
    "beam": Look("#2e9e6b", "s"),
    "specdec": Look("#3b74c4", "D"),
    "specdec_relaxed": Look("#d98a1f", "^"),
    "drafter_only": Look("#8a5fbf", "v"),
}
_COLOURS = ["#17a2b8", "#d1453b", "#9aa521", "#d668b0", "#8c564b", "#1b2f6e", "#e3c018", "#0b5d4e", "#f2948c"]
_MARKERS = "PX*hp<>d"  # one fewer than the colours, so that a colour that comes again has another marker


def looks(systems: Mapping[str, str], others: Iterable[str] = ()) -> dict[str, Look]:
    """By title. `systems` maps names to titles; a user's own take the spare looks in order, and `others` the rest."""
    spare = map(Look, cycle(_COLOURS), cycle(_MARKERS))
    taken = {title: _BUILT_IN.get(name) or next(spare) for name, title in systems.items()}
    return taken | {title: next(spare) for title in dict.fromkeys(others) if title not in taken}
