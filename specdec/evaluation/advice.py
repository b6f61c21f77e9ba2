"""What would make an adapted drafter better, by its own learning curves."""

from typing import Literal, NamedTuple

_MEMORISING = 1.06  # how much better it may do on sources that it has trained on, before they count as used up

Shortage = Literal["text", "disk", "time"]  # what ended the verifier's decoding


class Point(NamedTuple):
    """Tokens a round at one moment of training."""

    progress: float
    held_out: float
    trained_on: float


def advise(curve: list[Point], passes: float, shortage: Shortage) -> str:
    """`passes` is how many times it has been over the verifier's outputs."""
    first, last = curve[0], curve[-1]
    middle = min(curve, key=lambda point: abs(point.progress - 0.5))
    facts = (
        f"After {passes:.1f} passes over the outputs it gets {last.trained_on:.2f} tokens a round on sources that it "
        f"has trained on, and {last.held_out:.2f} on held-out ones"
    )
    facts += (
        "." if middle is last else f", where it had {middle.held_out:.2f} at {middle.progress:.0%} of its training."
    )
    # Within the first pass, any gap between the two is that of their samples.
    easier = first.trained_on / first.held_out if first.progress * passes <= 1 else 1
    if passes <= 1.5 or last.trained_on < _MEMORISING * easier * last.held_out:
        return f"{facts} It has not used up its text, so more time would help most: raise trainer.max_time."
    remedies = {
        "text": "give it more sources",
        "disk": "raise adapt.disk_gigabytes, which kept the verifier from decoding all the sources",
        "time": "raise adapt.generation_share or trainer.max_time, so that the verifier decodes more of the sources",
    }
    return f"{facts} It is learning its text by heart, so more text would help most: {remedies[shortage]}."
