"""A network with its caches, kept in step with a batch whose rows come, go and roll back."""

from collections.abc import Iterable

import torch
from torch import Tensor

from specdec.decoding.job import Job
from specdec.decoding.row import Row
from specdec.models.cache import Cache
from specdec.models.transformer import EncoderDecoder, Transformer

_ENCODER_TOKENS = 2048  # encoded at once: enough to fill the machine, and little padding or scratch memory


class Sources:
    """Keeps the encoding of `rows[i]` in row i of `memory`. A source is encoded when it is first needed."""

    def __init__(self, network: EncoderDecoder, batch_size: int, longest: int) -> None:
        self.network = network
        self.memory = network.new_cache(batch_size, min(longest, network.architecture.max_positions))
        self.rows: list[Row] = []

    def seat(self, rows: list[Row], *others: Cache) -> list[int | None]:
        """Move rows of `memory` and of `others` to where `rows` now has them. Returns where each one was."""
        places = {row: place for place, row in enumerate(self.rows)}
        origins = [places.get(row) for row in rows]
        for cache in (self.memory, *others):
            cache.gather({place: origin for place, origin in enumerate(origins) if origin is not None})
        new = [place for place, origin in enumerate(origins) if origin is None]
        new.sort(key=lambda place: len(rows[place].source))
        while new:
            count = max(1, _ENCODER_TOKENS // len(rows[new[-1]].source))
            new, group = new[:-count], new[-count:]
            sources = [self.readable(rows[place].source) for place in group]
            self.memory.put(group, self.network.encode(self.network.pad(sources), list(map(len, sources))))
        self.rows = list(rows)
        return origins

    def readable(self, tokens: list[int]) -> list[int]:
        """`tokens` as far as this network can read them: a drafter's tables may be smaller than the verifier's."""
        return self.known(tokens[: self.network.architecture.max_positions])

    def known(self, tokens: list[int]) -> list[int]:
        vocab = self.network.architecture.vocab_size
        return tokens if max(tokens, default=0) < vocab else [min(token, vocab - 1) for token in tokens]


class Runner:
    """Runs an autoregressive network on just the tokens that its cache does not hold yet."""

    def __init__(self, network: Transformer, job: Job) -> None:
        self.network, self.start = network, job.start
        self.sources = Sources(network, job.batch_size, job.longest_source)
        self.capacity = job.longest_target + job.largest_block  # a short block is padded to its batch's longest
        self.past = network.new_cache(job.batch_size, self.capacity)
        self.cached: list[list[int]] = []  # the tokens behind each row of `past`

    def score_blocks(self, rows: list[Row], blocks: list[list[int]]) -> Tensor:
        """(rows, block + 1, vocab): scores at each position of each block, and after it."""
        hidden, _ = self._run(rows, blocks, map(len, blocks))
        return self.network.logits(hidden)

    def score_next(self, rows: list[Row], blocks: list[list[int]]) -> Tensor:
        """(rows, vocab): scores for the token after each block."""
        hidden, counts = self._run(rows, blocks, [0] * len(rows))
        if min(counts) == max(counts):
            return self.network.logits(hidden[:, -1])
        last = torch.tensor([[*range(len(rows))], [count - 1 for count in counts]], device=hidden.device)
        return self.network.logits(hidden[last[0], last[1]])

    def _run(self, rows: list[Row], blocks: list[list[int]], extra: Iterable[int]) -> tuple[Tensor, list[int]]:
        """Feed each row its last token, `extra` before it, and any others that the cache lacks."""
        if rows != self.sources.rows:
            origins = self.sources.seat(rows, self.past)
            self.cached = [[] if origin is None else self.cached[origin] for origin in origins]
        sequences = [[self.start, *row.tokens, *block] for row, block in zip(rows, blocks, strict=True)]
        kept = [
            _shared_prefix(cached, sequence, len(sequence) - 1 - more)
            for cached, sequence, more in zip(self.cached, sequences, extra, strict=True)
        ]
        # Padding must fit too. When one row has much to catch up on, a long one feeds some tokens again.
        width = max(len(sequence) - keep for sequence, keep in zip(sequences, kept, strict=True))
        kept = [min(keep, self.capacity - width) for keep in kept]
        new = [self.sources.known(sequence[keep:]) for sequence, keep in zip(sequences, kept, strict=True)]

        self.past.lengths[: len(rows)] = kept  # this is the whole rollback
        hidden = self.network.decode(self.network.pad(new), self.sources.memory, self.past)
        self.past.lengths[: len(rows)] = map(len, sequences)
        self.cached = sequences
        return hidden, list(map(len, new))


def _shared_prefix(first: list[int], second: list[int], at_most: int) -> int:
    length = min(len(first), at_most)
    while first[:length] != second[:length]:
        length -= 1
    return length
