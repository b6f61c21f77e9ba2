"""A generated translation task that a tiny model learns in seconds.

Each word has one translation, adjectives follow their noun in the target, and a few nouns have two
translations, of which the article decides.
"""

import random
from pathlib import Path

from specdec.storage.cache import cached
from specdec.storage.files import write_text

_SIZES = {"train": 6000, "valid": 100, "test": 100}
_ARTICLES = {"the": "lo", "a": "un"}
_ADJECTIVES = {"red": "ruba", "old": "velo", "small": "piko", "quiet": "muta", "wild": "fera", "green": "verda"}
_NOUNS = {"dog": "kano", "bird": "avo", "child": "nino", "boat": "navo", "horse": "eko", "cook": "koko"}
_INDEFINITE_NOUNS = {"dog": "hundo", "boat": "barko"}
_VERBS = {"sees": "vidas", "follows": "sekvas", "finds": "trovas", "paints": "pintas", "hears": "audas"}
_LINKS = {"near": "apud", "behind": "post", "with": "kun", "without": "sen"}


def toy_root() -> Path:
    """A folder that holds `toy/{train,valid,test}.{src,tgt}`."""
    return cached("toy", Path(__file__), _write)


def _write(root: Path) -> None:
    generator = random.Random(0)
    for split, size in _SIZES.items():
        sides = zip(*(_pair(generator) for _ in range(size)), strict=True)
        for suffix, lines in zip(("src", "tgt"), sides, strict=True):
            write_text(root / "toy" / f"{split}.{suffix}", "\n".join(lines) + "\n")


def _pair(generator: random.Random) -> tuple[str, str]:
    def word(words: dict[str, str]) -> tuple[str, str]:
        return generator.choice(list(words.items()))

    def phrase() -> tuple[str, str]:
        article = word(_ARTICLES)
        noun = word(_NOUNS | _INDEFINITE_NOUNS if article[0] == "a" else _NOUNS)
        if generator.random() < 0.5:
            return f"{article[0]} {noun[0]}", f"{article[1]} {noun[1]}"
        adjective = word(_ADJECTIVES)
        return f"{article[0]} {adjective[0]} {noun[0]}", f"{article[1]} {noun[1]} {adjective[1]}"

    parts = [phrase(), word(_VERBS), phrase()]
    if generator.random() < 0.5:
        parts += [word(_LINKS), phrase()]
    source, target = zip(*parts, strict=True)
    return " ".join(source), " ".join(target)
