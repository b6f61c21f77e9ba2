"""Two text files, in which line n of the one belongs to line n of the other."""

from collections.abc import Iterator
from itertools import zip_longest
from pathlib import Path

from specdec.data.formats.base import Split, TextExample
from specdec.errors import SpecDecError


class AlignedFiles(Split):
    def examples(self) -> Iterator[TextExample]:
        blank = 0  # held back until text follows: blank lines at the end of either file are not examples
        for source, target in zip_longest(*(map(str.strip, self.lines(file)) for file in self.files)):
            if not (source or target):
                blank += 1
                continue
            if source is None or target is None:
                sizes = " and ".join(map(self._size, self.files))
                raise SpecDecError(f"{sizes}. The two sides need one line for each example, and no title.")
            while blank:
                yield "", [""]
                blank -= 1
            yield source, [target]

    def _size(self, file: Path) -> str:
        blank = [not line.strip() for line in self.lines(file)]
        return f"{file} has {len(blank):,} lines" + (f" ({sum(blank):,} blank)" if any(blank) else "")
