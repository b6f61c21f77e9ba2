"""fairseq's dictionary: a token and its count on each line, in the order of their ids."""

import re
from pathlib import Path

from specdec.data.formats.lines import read_lines
from specdec.errors import SpecDecError

SPECIALS = ("<s>", "<pad>", "</s>", "<unk>")  # they come first, and are not in the file
BOS, PAD, EOS, UNKNOWN = range(len(SPECIALS))
FILLER = "madeupword"  # fairseq pads a dictionary to a multiple of eight with these

# The token may come out empty: the authors' dictionary has a byte-order mark for one, which reading drops.
_ENTRY = re.compile(r"[ \t]*+([^ \t]++)[ \t]++\d++(?: #fairseq:overwrite)?[ \t]*| \d++[ \t]*")


def read_dictionary(file: Path) -> list[str]:
    """The token of each id, special ones included."""
    tokens = list(SPECIALS)
    for number, line in enumerate(read_lines(file), 1):
        if entry := _ENTRY.fullmatch(line):
            tokens.append(entry[1] or "")
        elif line.strip():
            raise SpecDecError(
                f"{file}, line {number}, is not a token and its count with a space between: {line!r:.60}. "
                "Use the dictionary as fairseq wrote it."
            )
    if len(tokens) == len(SPECIALS):
        raise SpecDecError(f"The dictionary {file} is empty. Copy it again.")
    return tokens
