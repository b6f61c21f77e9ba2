"""Tokenised corpora in memory-mapped files."""

import logging
from collections import Counter
from collections.abc import Iterable, Iterator, Sequence
from contextlib import ExitStack
from itertools import chain, islice
from pathlib import Path
from typing import TypeVar

import numpy as np

from specdec.data.corpus import Split
from specdec.data.tokenizers import SENTENCEPIECE_FILE, SentencePiece, Tokenizer, learn_sentencepiece
from specdec.errors import SpecDecError
from specdec.storage import cached, read_json, write_json

log = logging.getLogger(__name__)

FORMAT_VERSION = 1
_SIDES = ("source", "target")
_INTEGER = np.dtype("<i4")

T = TypeVar("T")
Pair = tuple[Sequence[int], Sequence[int]]


class Side:
    """The token ids of one side's sentences, end to end in one file, with their lengths in another."""

    def __init__(self, stem: Path, count: int) -> None:
        self.files = [stem.with_suffix(".ids"), stem.with_suffix(".lengths")]
        try:
            self.ids = np.asarray(np.memmap(self.files[0], _INTEGER, mode="r"))
            self.lengths = np.fromfile(self.files[1], _INTEGER)
            self.starts = np.concatenate([[0], self.lengths.cumsum(dtype=np.int64)])
            if (len(self.lengths), self.starts[-1]) != (count, len(self.ids)):
                raise ValueError("its files are cut off")
        except (OSError, ValueError) as error:
            raise SpecDecError(f"{stem.parent} is damaged ({error}). Delete it to have it made again.") from error

    def __len__(self) -> int:
        return len(self.lengths)

    def __getitem__(self, index: int) -> list[int]:
        return self.ids[self.starts[index] : self.starts[index + 1]].tolist()


class Prepared:
    def __init__(self, folder: Path) -> None:
        self.folder = folder
        summary = read_json(folder / "prepared.json", FORMAT_VERSION)
        self.dropped: dict[str, int] = summary["dropped"]
        self.source, self.target = (Side(folder / side, summary["pairs"]) for side in _SIDES)

    def __len__(self) -> int:
        return len(self.source)


def write_prepared(folder: Path, pairs: Iterable[Pair], max_length: int) -> None:
    """Write the `pairs` that are fit to train on, and count the others."""
    dropped: Counter[str] = Counter()

    def fit(pair: Pair) -> bool:
        shorter, longer = sorted(map(len, pair))
        reason = "an empty side" if shorter < 2 else f"over {max_length} tokens" if longer > max_length else None
        if reason:
            dropped[reason] += 1
        return reason is None

    count = 0
    with ExitStack() as stack:
        ids, lengths = (
            [stack.enter_context((folder / f"{side}.{kind}").open("wb")) for side in _SIDES]
            for kind in ("ids", "lengths")
        )
        for chunk in chunks(filter(fit, pairs), 10_000):
            count += len(chunk)
            for side, sentences in enumerate(zip(*chunk, strict=True)):
                ids[side].write(np.fromiter(chain.from_iterable(sentences), _INTEGER).tobytes())
                lengths[side].write(np.fromiter(map(len, sentences), _INTEGER).tobytes())
    if not count:
        raise SpecDecError(
            f"No training pair is usable (dropped: {dict(dropped)}). Check data.train and data.max_length."
        )
    write_json(folder / "prepared.json", {"pairs": count, "dropped": dict(dropped)}, FORMAT_VERSION)


def joint_vocabulary(split: Split, sides: tuple[str, str], size: int) -> SentencePiece:
    """One SentencePiece model for both sides of `split`, from the cache or learned now."""

    def learn(folder: Path) -> None:
        # SentencePiece would swallow an error raised while it reads, so the files are checked first.
        log.info("Learning a vocabulary from %s pairs", f"{sum(1 for _ in split.pairs()):,}")
        learn_sentencepiece(chain.from_iterable(split.pairs()), size, folder / SENTENCEPIECE_FILE)

    return SentencePiece(cached("vocabulary", [split.files, sides, size], learn) / SENTENCEPIECE_FILE)


def prepare(
    split: Split, sides: tuple[str, str], tokenizer: Tokenizer, max_length: int, truncate: bool = False
) -> Prepared:
    """`split` as token ids, from the cache or tokenised now."""

    def encode(texts: Sequence[str], cut: bool) -> list[list[int]]:
        rows = (ids if text.strip() else [] for text, ids in zip(texts, tokenizer.encode(texts), strict=True))
        return [ids[: max_length - 1] + ids[-1:] if cut and len(ids) > max_length else ids for ids in rows]

    def tokenised() -> Iterator[Pair]:
        for chunk in chunks(split.pairs(), 10_000):
            sources, targets = zip(*chunk, strict=True)
            yield from zip(encode(sources, truncate), encode(targets, False), strict=True)

    ingredients = [FORMAT_VERSION, split.files, sides, tokenizer.files, max_length, truncate]
    prepared = Prepared(cached("prepared", ingredients, lambda to: write_prepared(to, tokenised(), max_length)))
    dropped = "".join(f"; dropped {count:,} with {reason}" for reason, count in prepared.dropped.items())
    log.info("%s training pairs%s", f"{len(prepared):,}", dropped)
    return prepared


def chunks(items: Iterable[T], size: int) -> Iterator[list[T]]:
    iterator = iter(items)
    while chunk := list(islice(iterator, size)):
        yield chunk
