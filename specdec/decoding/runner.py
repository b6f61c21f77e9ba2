"""Networks with their caches, kept in step with a batch whose rows come, go and roll back."""

from collections.abc import Callable

import torch
from torch import Tensor

from specdec.decoding.job import Job
from specdec.decoding.request import UNREAD, Draft, Request
from specdec.models.devices import upload
from specdec.models.kv_cache import KVCache
from specdec.models.transformer import EncoderDecoder, Transformer

_ENCODER_TOKENS = 2048  # encoded at once: enough to fill the machine, and little padding or scratch memory


class Seats:
    """Keeps what `encode` makes of `rows[i]` in row i of `memory`. A source is encoded when it is first needed.

    A decoder-only model has no memory, and nothing to encode.
    """

    def __init__(self, memory: KVCache | None, encode: Callable[[list[Request]], KVCache]) -> None:
        self.memory, self.encode = memory, encode
        self.rows: list[Request] = []

    def seat(self, rows: list[Request], *others: KVCache) -> list[int | None]:
        """Move rows of `memory` and of `others` to where `rows` now has them. Returns where each one was."""
        places = {row: place for place, row in enumerate(self.rows)}
        origins = [places.get(row) for row in rows]
        for cache in filter(None, (self.memory, *others)):
            cache.gather({place: origin for place, origin in enumerate(origins) if origin is not None})
        new = [place for place, origin in enumerate(origins) if origin is None]
        new.sort(key=lambda place: len(rows[place].source))
        while new and self.memory is not None:
            count = max(1, _ENCODER_TOKENS // len(rows[new[-1]].source))
            new, group = new[:-count], new[-count:]
            self.memory.put(group, self.encode([rows[place] for place in group]))
        self.rows = list(rows)
        return origins


def seats_for(network: EncoderDecoder, job: Job, verifies: bool = False) -> Seats:
    def encode(rows: list[Request]) -> KVCache:
        sources = [readable(network, row.source) for row in rows]
        memory = network.encode(network.pad(sources), list(map(len, sources)))
        for index, row in enumerate(rows):
            if verifies and row.states and memory.encoded is not None:
                row.states.source = memory.encoded[index, : len(row.source)]
        return memory

    longest = min(job.longest_source, network.architecture.max_positions)
    return Seats(None if network.encoder is None else network.new_cache(job.batch_size, longest), encode)


def prefill(network: Transformer, past: KVCache, places: dict[int, Request]) -> None:
    """Put each row's prompt, but for its last token, in its places in `past`. Alone, a prompt needs no padding."""
    for row in {row: None for row in places.values() if len(row.lead) > 1}:
        read = network.new_cache(1, len(row.lead) - 1)
        network.decode(network.pad([known(network, row.lead[:-1])]), None, read)
        read.lengths[0] = len(row.lead) - 1
        for place in (place for place, seated in places.items() if seated is row):
            past.put([place], read)


def _newcomers(rows: list[Request], origins: list[int | None]) -> dict[int, Request]:
    return {place: rows[place] for place, origin in enumerate(origins) if origin is None}


def readable(network: EncoderDecoder, source: list[int]) -> list[int]:
    """`source` as far as this network can read it: a drafter's tables may be smaller than the verifier's."""
    return known(network, source[: network.architecture.max_positions])


def known(network: EncoderDecoder, tokens: list[int]) -> list[int]:
    vocab = network.architecture.vocab_size
    return tokens if max(tokens, default=0) < vocab else [min(token, vocab - 1) for token in tokens]


class Verifier:
    """It has seen every token of a row but the last, so each pass reads that one and the block."""

    def __init__(self, network: Transformer, job: Job) -> None:
        self.network = network
        self.seats = seats_for(network, job, verifies=True)
        # A short block is padded to its batch's longest.
        self.past = network.new_cache(job.batch_size, job.longest_target + job.largest_block)

    def seat(self, rows: list[Request]) -> None:
        if rows != self.seats.rows:
            self.past.lengths[: len(self.seats.rows)] = [row.seen for row in self.seats.rows]
            prefill(self.network, self.past, _newcomers(rows, self.seats.seat(rows, self.past)))

    def score(self, rows: list[Request], draft: Draft) -> Tensor:
        """(rows, block + 1, vocab): scores at each position of each block, and after it."""
        pairs = zip(rows, draft.blocks, strict=True)
        tokens = self.network.pad([[row.latest, *block] for row, block in pairs])
        if draft.unread is not None:
            tokens[:, 1:] = draft.unread
        self.past.lengths[: len(rows)] = [row.seen for row in rows]  # this is the whole rollback
        hidden = self.network.decode(tokens, self.seats.memory, self.past)
        for index, row in enumerate(rows):
            if row.states:
                row.states.target[len(row.tokens) :] = hidden[index].unbind()
        return self.network.logits(hidden)


class Follower:
    """A drafting network. It may have missed rounds, so it is fed whichever tokens its cache lacks."""

    def __init__(self, network: Transformer, job: Job) -> None:
        self.network = network
        self.seats = seats_for(network, job)
        self.capacity = job.longest_target + job.largest_block
        self.past = network.new_cache(job.batch_size, self.capacity)
        self.cached: list[list[int]] = []  # the tokens behind each row of `past`

    def score_next(self, rows: list[Request], draft: Draft) -> Tensor:
        """(rows, vocab): scores for the token after each block."""
        network = self.network
        if rows != self.seats.rows:
            origins = self.seats.seat(rows, self.past)
            prefill(network, self.past, _newcomers(rows, origins))
            self.cached = [
                row.lead[:-1] if was is None else self.cached[was] for row, was in zip(rows, origins, strict=True)
            ]
        sequences = [[*row.lead, *row.tokens, *block] for row, block in zip(rows, draft.blocks, strict=True)]
        kept = list(map(_shared_prefix, self.cached, sequences))
        kept = within_capacity(kept, list(map(len, sequences)), self.capacity)
        new = [known(network, sequence[keep:]) for sequence, keep in zip(sequences, kept, strict=True)]
        tokens = network.pad(new)
        if draft.unread is not None:  # only the latest can be new
            latest = draft.unread[:, -1:].clamp(max=network.architecture.vocab_size - 1)
            tokens = torch.where(tokens == UNREAD, latest, tokens)

        self.past.lengths[: len(rows)] = kept
        hidden = network.decode(tokens, self.seats.memory, self.past)
        self.past.lengths[: len(rows)] = map(len, sequences)
        self.cached = sequences
        return network.logits(last_of(hidden, list(map(len, new))))


def within_capacity(kept: list[int], lengths: list[int], capacity: int) -> list[int]:
    """Padding must fit too. When one row has much to catch up on, a long one feeds some tokens again."""
    width = max(length - keep for length, keep in zip(lengths, kept, strict=True))
    return [min(keep, capacity - width) for keep in kept]


def last_of(hidden: Tensor, counts: list[int]) -> Tensor:
    """(rows, tokens, width) -> (rows, width) at the last of each row's `counts` real tokens."""
    if min(counts) == max(counts):
        return hidden[:, -1]
    rows, last = upload([[*range(len(counts))], [count - 1 for count in counts]], hidden.device)
    return hidden[rows, last]


def _shared_prefix(cached: list[int], sequence: list[int]) -> int:
    """Its length, short of the last token of `sequence`, which has to be fed for its scores."""
    length = min(len(cached), len(sequence) - 1)
    while cached[:length] != sequence[:length]:
        length -= 1
    return length
