"""Plain text: a source on each line, and an output in its place."""

from collections.abc import Iterator
from dataclasses import dataclass
from io import BufferedIOBase
from itertools import count

from specdec.data.formats.lines import arriving_lines, one_line, tidied
from specdec.data.inputs.base import Entry, Input, Output, json_line, parted


@dataclass
class Lines(Input):
    name: str
    encoding: str | None
    scored: bool  # each output is a line of JSON
    split: bool  # the text is a document, whose white space is kept

    def entries(self, stream: BufferedIOBase) -> Iterator[list[Entry]]:
        numbers, keeps = count(1), self.split and not self.scored
        for lines in arriving_lines(stream, self.name, self.encoding, exact=True):
            yield [Entry(next(numbers), tidied(line), "", parted(line)[1] if keeps else "\n") for line in lines]

    def written(self, entry: Entry, output: Output) -> str:
        if self.scored:
            return json_line(output)
        return output["text"] if self.split else one_line(output["text"])
