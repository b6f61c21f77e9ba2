"""Draw the README's picture, `docs/rounds.svg`: t5-base translates one sentence, drafted by t5-small."""

from collections.abc import Iterator
from html import escape
from pathlib import Path

import specdec
from specdec.evaluation.reports.trace import Piece, trace
from specdec.storage.files import write_text

SOURCE = "The bridge reopens on Monday, after two years of repairs, and the city expects about 40,000 cars a day."
SETTINGS = {"prefix": "translate English to German: ", "block_size": 5}

_LETTER, _LINE, _MARGIN = 7.2, 22, 84  # pixels
_FILLS = {"accepted": "#c9ebcf", "dropped": "#fbdcd9", "corrected": "#c6dcfd", "added": "#c6dcfd"}
_LEGEND = [
    Piece(" drafted and kept ", "accepted"),
    Piece(" drafted and dropped ", "dropped"),
    Piece(" the verifier's own token ", "added"),
]


def draw(rounds: list[list[Piece]]) -> str:
    output = "".join(piece.text for pieces in rounds for piece in pieces if piece.mark != "dropped")
    shapes, line, written = [_label("source", 1), _text(SOURCE, 0, 1)], 2.4, 0
    for number, pieces in enumerate(rounds, 1):
        shapes += [_label(f"round {number}", line), *_round(pieces, written, line)]
        written += sum(len(piece.text) for piece in pieces if piece.mark != "dropped")
        line += 2.2 if pieces[-1].mark == "corrected" else 1.2
    shapes += [_label("output", line + 0.2), _text(output, 0, line + 0.2)]
    column = 0
    for piece in _LEGEND:
        shapes.append(_token(piece, column, line + 1.8))
        column += len(piece.text) + 2
    width, height = round(_MARGIN + _LETTER * (max(len(SOURCE), len(output)) + 2)), round(_LINE * (line + 2.6))
    opening = (
        f'<svg xmlns="http://www.w3.org/2000/svg" viewBox="0 0 {width} {height}" width="{width}" font-size="12" '
        'font-family="Menlo, Consolas, DejaVu Sans Mono, monospace" fill="#1c2128">'
    )
    return "\n".join([opening, f'<rect width="{width}" height="{height}" rx="8" fill="#fff"/>', *shapes, "</svg>\n"])


def _round(pieces: list[Piece], column: int, line: float) -> Iterator[str]:
    """Each token stands where it would in the output, so a correction goes under the first that was dropped."""
    kept = column + sum(len(piece.text) for piece in pieces if piece.mark == "accepted")
    for piece in pieces:
        yield _token(piece, kept, line + 1) if piece.mark == "corrected" else _token(piece, column, line)
        column += len(piece.text)


def _token(piece: Piece, column: int, line: float) -> str:
    x, width = _MARGIN + _LETTER * column, _LETTER * len(piece.text)
    box = f'x="{x:.1f}" y="{_LINE * line - 14:.1f}" width="{width - 1:.1f}" height="20" rx="3"'
    style = ' fill="#a1221a" text-decoration="line-through"' if piece.mark == "dropped" else ""
    return f'<rect {box} fill="{_FILLS[piece.mark]}"/>{_text(piece.text, column, line, style)}'


def _text(text: str, column: int, line: float, style: str = "") -> str:
    """Fitted to its columns, whichever font the reader has."""
    x = _MARGIN + _LETTER * (column + len(text) - len(text.lstrip()))
    place = f'x="{x:.1f}" y="{_LINE * line:.1f}" textLength="{_LETTER * len(text.strip()):.1f}"'
    return f"<text {place}{style}>{escape(text.strip())}</text>" if text.strip() else ""


def _label(text: str, line: float) -> str:
    return f'<text x="14" y="{_LINE * line:.1f}" fill="#5b6470">{text}</text>'


if __name__ == "__main__":
    decoder = specdec.load("google-t5/t5-base", "google-t5/t5-small", drafter_precision="exact")
    settings = decoder.engine.settings(SETTINGS)
    [row] = decoder.engine.generate(decoder.encode([SOURCE], settings), settings)
    picture = draw(trace(row, decoder.tokenizer, decoder.engine.generation.eos))
    write_text(Path(__file__).resolve().parents[1] / "docs" / "rounds.svg", picture)
    print(f"{len(row.tokens)} tokens in {row.rounds} rounds")
