"""A verifier's outputs and hidden states on disk, for training a drafter on. Only their lengths are in memory."""

import itertools
import os
from collections.abc import Iterator, Sequence
from dataclasses import asdict, dataclass
from pathlib import Path
from typing import NamedTuple, TypedDict

import numpy as np
import torch
from torch import Tensor
from torch.nn.utils.rnn import pad_sequence

from specdec.errors import SpecDecError
from specdec.storage import read_json, write_json

FORMAT_VERSION = 1
_SOURCE_SHARE = 8  # a batch holds at most this many source tokens for each of its target tokens


class Example(NamedTuple):
    encoded: Tensor  # (source, width); empty for a decoder-only verifier
    states: Tensor  # (target, width)
    tokens: list[int]  # the token that the decoder read first, then the one chosen from each state


class StateBatch(TypedDict):
    encoded: Tensor
    source_lengths: list[int]
    states: Tensor
    tokens: Tensor
    lengths: Tensor


@dataclass
class Summary:
    """Written after the data that it counts, so whatever a kill left beyond it is cut off."""

    width: int
    sources: int = 0  # taken from the input, usable or not
    examples: int = 0
    vectors: int = 0
    tokens: int = 0
    seconds: float = 0.0
    finished: bool = False


class StateStore:
    def __init__(self, folder: Path, width: int) -> None:
        self.folder, self.record = folder, folder / "states.json"
        self.summary = Summary(**read_json(self.record, FORMAT_VERSION)) if self.record.exists() else Summary(width)
        self._states, self._tokens, self._lengths = (
            folder / name for name in ("states.f16", "tokens.i32", "lengths.i32")
        )
        sizes = (self.bytes, 4 * self.summary.tokens, 8 * self.summary.examples)
        folder.mkdir(parents=True, exist_ok=True)
        for file, size in zip((self._states, self._tokens, self._lengths), sizes, strict=True):
            file.touch()
            if file.stat().st_size < size:
                raise SpecDecError(f"{file} is cut off. Delete {folder} to have it made again.")
            os.truncate(file, size)

    @property
    def bytes(self) -> int:
        return 2 * self.summary.vectors * self.summary.width

    def append(self, examples: Sequence[Example], sources: int, seconds: float) -> None:
        summary, limit = self.summary, torch.finfo(torch.float16).max
        try:
            with (
                self._states.open("ab") as states,
                self._tokens.open("ab") as tokens,
                self._lengths.open("ab") as sizes,
            ):
                for example in examples:
                    vectors = torch.cat(example[:2]).float().clamp_(-limit, limit).half().cpu().numpy()
                    states.write(vectors.astype("<f2").tobytes())
                    tokens.write(np.array(example.tokens, "<i4").tobytes())
                    sizes.write(np.array([len(example.encoded), len(example.states)], "<i4").tobytes())
                    summary.vectors += len(vectors)
                    summary.tokens += len(example.tokens)
        except OSError as error:
            raise SpecDecError(
                f"Cannot write in {self.folder}: {error.strerror}. Free some space and run again, "
                "or start anew with a lower adapt.disk_gigabytes."
            ) from error
        summary.examples += len(examples)
        summary.sources += sources
        summary.seconds += seconds
        write_json(self.record, asdict(summary), FORMAT_VERSION)

    def finish(self) -> None:
        self.summary.finished = True
        write_json(self.record, asdict(self.summary), FORMAT_VERSION)

    def token_counts(self, vocab_size: int) -> Tensor:
        return torch.from_numpy(np.bincount(np.memmap(self._tokens, "<i4", mode="r"), minlength=vocab_size))

    def batches(self, max_tokens: int, seed: int, start: int = 0) -> Iterator[StateBatch]:
        """An endless stream, from its batch number `start`."""
        width = self.summary.width
        sources, targets = np.fromfile(self._lengths, "<i4").reshape(-1, 2).T.astype(np.int64)
        vector_ends, token_ends = (sources + targets).cumsum(), (targets + 1).cumsum()
        all_tokens = np.memmap(self._tokens, "<i4", mode="r")
        epochs = (_epoch(sources, targets, max_tokens, seed, epoch) for epoch in itertools.count())
        with self._states.open("rb") as file:  # read, not mapped, so that the process does not grow with the file
            for rows in itertools.islice(itertools.chain.from_iterable(epochs), start, None):
                parts, tokens = [], []
                for row in rows:
                    count = sources[row] + targets[row]
                    file.seek(2 * width * (vector_ends[row] - count))
                    vectors = torch.from_numpy(np.fromfile(file, "<f2", count * width)).view(-1, width)
                    parts.append(vectors.split([int(sources[row]), int(targets[row])]))
                    tokens.append(torch.tensor(all_tokens[token_ends[row] - targets[row] - 1 : token_ends[row]]))
                encoded, states = (
                    pad_sequence(list(side), batch_first=True).float() for side in zip(*parts, strict=True)
                )
                yield StateBatch(
                    encoded=encoded,
                    source_lengths=sources[rows].tolist(),
                    states=states,
                    tokens=pad_sequence(tokens, batch_first=True).long(),
                    lengths=torch.from_numpy(targets[rows]),
                )


def _epoch(sources: np.ndarray, targets: np.ndarray, max_tokens: int, seed: int, epoch: int) -> list[np.ndarray]:
    """Every example once, in batches of similar lengths."""
    generator = np.random.default_rng([seed, epoch])
    order = np.lexsort((sources + 8 * generator.random(len(sources)), targets))
    sizes = np.maximum(targets, sources // _SOURCE_SHARE)[order]
    batches = np.split(order, np.flatnonzero(np.diff((sizes.cumsum() - 1) // max_tokens)) + 1)
    return [batches[index] for index in generator.permutation(len(batches))]
