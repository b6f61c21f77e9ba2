"""WikiText's `.raw` files, as prompts for a language model: the start of each long paragraph, and its rest."""

import re
from collections.abc import Iterator

from specdec.data.formats.base import Split, TextExample
from specdec.data.formats.records import Parquet

PROMPT_WORDS = 32
_FEWEST_WORDS = 64
_JOINS = (
    (re.compile(r" @([-,.])@ "), r"\1"),
    (re.compile(r'" ([^"]*?) "'), r'"\1"'),
    (re.compile(r" ([.,;:!?%)\]]|'(?:s|t|re|ve|ll|d|m)\b)"), r"\1"),
    (re.compile(r"(?<=s) '(?= )"), "'"),
    (re.compile(r"([(\[$£]) "), r"\1"),
)


class WikiText(Split):
    def examples(self) -> Iterator[TextExample]:
        for line in self._lines():
            words = _detokenised(line).split()
            if len(words) >= _FEWEST_WORDS and words[0] != "=":
                yield " ".join(words[:PROMPT_WORDS]), [" ".join(words[PROMPT_WORDS:])]

    def _lines(self) -> Iterator[str]:
        [file] = self.files
        if file.suffix.lower() == ".parquet":  # as Hugging Face has it: a row for each line
            return (text for text, _ in Parquet(self.files, ("text", "text")).pairs())
        return self.lines(file)


def _detokenised(line: str) -> str:
    for pattern, joined in _JOINS:
        line = pattern.sub(joined, line)
    return line
