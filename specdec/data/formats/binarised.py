"""What `fairseq-preprocess` writes: for each side an index (`.idx`), token ids (`.bin`) and a dictionary."""

import struct
from collections.abc import Iterator
from dataclasses import dataclass
from pathlib import Path

import numpy as np

from specdec.data.formats.base import Split, TextPair
from specdec.data.formats.lines import MAX_LINE_LENGTH, open_binary, read_chunk
from specdec.data.tokenizers.bpe import unsegment
from specdec.data.tokenizers.dictionary import EOS, UNKNOWN, read_dictionary
from specdec.errors import SpecDecError

_MAGIC = b"MMIDIDX\0\0"
_HEADER = struct.Struct("<9sQBQ")  # the magic, the version, the type of an id, the number of sentences
_ID_TYPES = {1: "u1", 2: "i1", 3: "<i2", 4: "<i4", 5: "<i8", 8: "<u2", 9: "<u4", 10: "<u8"}


@dataclass(frozen=True)
class Binarised(Split):
    """`files` are the source's index, ids and dictionary, then the target's."""

    segmented: bool = False  # the text keeps its BPE pieces apart

    def pairs(self) -> Iterator[TextPair]:
        dictionaries = self.dictionaries()
        for pair in self.id_pairs():
            source, target = (
                " ".join(tokens[index] for index in ids if index >= UNKNOWN)
                for tokens, ids in zip(dictionaries, pair, strict=True)
            )
            yield (source, target) if self.segmented else (unsegment(source), unsegment(target))

    def dictionaries(self) -> list[list[str]]:
        return [read_dictionary(file) for file in self.files[2::3]]

    def id_pairs(self) -> Iterator[tuple[list[int], list[int]]]:
        source, target = _Sentences(*self.files[:3]), _Sentences(*self.files[3:])
        if len(source.lengths) != len(target.lengths):
            raise SpecDecError(
                f"{self.files[0]} has {len(source.lengths):,} sentences and {self.files[3]} has "
                f"{len(target.lengths):,}. Use the two sides of one split."
            )
        return zip(source, target, strict=True)


class _Sentences:
    def __init__(self, index: Path, data: Path, dictionary: Path) -> None:
        table = _mapped(index)
        if len(table) < _HEADER.size:
            raise _damaged(index)
        magic, version, code, count = _HEADER.unpack(table[: _HEADER.size].tobytes())
        if (magic, version) != (_MAGIC, 1) or code not in _ID_TYPES:
            raise SpecDecError(f"{index} is not in fairseq's mmap format. Binarise it with --dataset-impl mmap.")
        if len(table) != _HEADER.size + 12 * count:
            raise _damaged(index)
        self.lengths = np.frombuffer(table, "<i4", count, _HEADER.size)
        offsets = np.frombuffer(table, "<i8", count, _HEADER.size + 4 * count)
        kind, self.ends = np.dtype(_ID_TYPES[code]), self.lengths.cumsum(dtype=np.int64)
        if ((self.lengths < 1) | (self.lengths > MAX_LINE_LENGTH)).any():
            raise _damaged(index)
        if (offsets != (self.ends - self.lengths) * kind.itemsize).any():
            raise _damaged(index)

        raw = _mapped(data)
        if len(raw) != self.lengths.sum(dtype=np.int64) * kind.itemsize:
            raise _damaged(data)
        self.ids = raw.view(kind)
        if (self.ids[self.ends - 1] != EOS).any():
            raise _damaged(data)
        size = len(read_dictionary(dictionary))
        if count and not 0 <= self.ids.min() <= self.ids.max() < size:
            raise SpecDecError(f"{data} has ids beyond the {size:,} of {dictionary}. Use the dictionary made with it.")

    def __iter__(self) -> Iterator[list[int]]:
        for end, length in zip(self.ends, self.lengths, strict=True):
            yield self.ids[end - length : end].tolist()


def _mapped(file: Path) -> np.ndarray:
    with open_binary(file) as stream:
        if file.suffix.lower() != ".gz" and file.stat().st_size:
            return np.asarray(np.memmap(file, np.uint8, mode="r"))
        return np.frombuffer(b"".join(iter(lambda: read_chunk(stream, str(file)), b"")), np.uint8)


def _damaged(file: Path) -> SpecDecError:
    return SpecDecError(f"{file} is cut off or damaged. Copy it again.")
