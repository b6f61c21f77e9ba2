"""New sources made from old ones, for distilling a small corpus.

A drafter has to learn the verifier, not the references, so any plausible source is a training example.
Joining the start of one sentence to the end of another, at a token that they share, gives such sources
in any language.
"""

from collections.abc import Iterable, Iterator, Sequence
from itertools import chain

import numpy as np

from specdec.data.prepared import Side


class InMemory:
    """Sentences laid out as a `Side` has them."""

    def __init__(self, sentences: Iterable[Sequence[int]]) -> None:
        rows = list(sentences)
        self.ids = np.fromiter(chain.from_iterable(rows), np.int32)
        self.starts = np.cumsum([0, *map(len, rows)])


def recombine(sentences: Side | InMemory, count: int, seed: int) -> Iterator[list[int]]:
    ids, starts = sentences.ids, sentences.starts
    generator = np.random.default_rng(seed)
    by_token = np.argsort(ids, kind="stable")  # every place in the corpus, grouped by the token there
    frequency = np.bincount(ids)
    first = frequency.cumsum() - frequency

    cuts = generator.integers(len(ids), size=count)
    joins = by_token[first[ids[cuts]] + generator.integers(frequency[ids[cuts]])]
    heads = starts[np.searchsorted(starts, cuts, side="right") - 1]
    tails = starts[np.searchsorted(starts, joins, side="right")]
    for head, cut, join, tail in zip(heads, cuts, joins, tails, strict=True):
        yield ids[head:cut].tolist() + ids[join:tail].tolist()
