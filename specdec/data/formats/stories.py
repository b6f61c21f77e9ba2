"""CNN/DailyMail's `.story` files: an article, then each sentence of its summary under a line `@highlight`."""

from collections.abc import Iterator

from specdec.data.formats.base import Split, TextExample
from specdec.data.formats.lines import clean

_MARKER = "@highlight"
_ENDINGS = (*".!?'`\")", "\u2019", "\u201d")


class Stories(Split):
    def examples(self) -> Iterator[TextExample]:
        """As version 3.0.0 of the corpus has them, with a full stop for each line that ends in none."""
        for file in self.files:
            article: list[str] = []
            highlights: list[str] = []
            part = article
            for line in filter(None, map(str.strip, self.lines(file))):
                if line.lower() == _MARKER:
                    part = highlights
                else:
                    part.append(line if line.endswith(_ENDINGS) else f"{line} .")
            yield clean(" ".join(article), str(file)), [clean("\n".join(highlights), str(file))]
