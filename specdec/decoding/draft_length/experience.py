"""What a decoder has learned of its drafter and its machine, kept from call to call. It steers only the speed."""

from specdec.decoding.draft_length.acceptance import Acceptance

_MEMORY = 0.97  # the weight that a round's timing keeps in the next
_DOUBT = 0.2  # the share of the measured overhead that each probe forgets
_USUAL = 1.4  # the most that drafting itself slows a small verifier, by evicting its weights and adding to its loop


class Slowness:
    """Real time over the time that was expected from the passes measured at load."""

    def __init__(self, prior: float) -> None:
        self.value, self._expected = prior, 0.0

    def record(self, spent: float, expected: float) -> None:
        history = self._expected or 10 * expected  # a plausible one at first, which an encoder's pass cannot swamp
        spent = min(spent, 3 * expected + self.value * history / 4)  # one stall of the machine must not decide
        self._expected = _MEMORY * history + expected
        self.value = (_MEMORY * history * self.value + spent) / self._expected


class Experience:
    def __init__(self) -> None:
        self.acceptance = Acceptance()
        self.drafting, self.verifying = Slowness(1.2), Slowness(1.0)
        self.credit = 0.0  # seconds saved up for the next probe

    @property
    def overhead(self) -> float:
        """What drafting really costs, over its bare passes: its encoder, catching up, choosing tokens.

        A busy or throttled machine slows the verifier as much, and that is no reason to draft less.
        """
        return self.drafting.value / self._machine

    @property
    def _machine(self) -> float:
        return max(1.0, self.verifying.value / _USUAL)

    def doubt_timing(self) -> None:
        """While nothing is drafted nothing is timed, so a slow spell would otherwise be believed for good."""
        self.drafting.value += _DOUBT * (self._machine - self.drafting.value)
