"""Two text files, in which line n of the one belongs to line n of the other."""

from collections.abc import Iterator
from itertools import repeat, zip_longest

from specdec.data.formats.base import Split, TextPair
from specdec.data.formats.lines import read_lines
from specdec.errors import SpecDecError


class AlignedFiles(Split):
    def pairs(self) -> Iterator[TextPair]:
        blank = 0  # held back until text follows: blank lines at the end of either file are not examples
        for source, target in zip_longest(
            *(map(str.strip, read_lines(file, self.reading.encoding)) for file in self.files)
        ):
            if not (source or target):
                blank += 1
                continue
            if source is None or target is None:
                raise self._uneven()
            if blank:
                yield from repeat(("", ""), blank)
                blank = 0
            yield source, target

    def _uneven(self) -> SpecDecError:
        sizes = []
        for file in self.files:
            blank = [not line.strip() for line in read_lines(file, self.reading.encoding)]
            sizes.append(f"{file} has {len(blank):,} lines" + (f" ({sum(blank):,} blank)" if any(blank) else ""))
        return SpecDecError(f"{' and '.join(sizes)}. The two sides need one line for each example, and no title.")
