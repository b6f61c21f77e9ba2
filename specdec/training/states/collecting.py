"""Having a verifier decode sources once, and keeping its outputs and states."""

import time
from collections.abc import Iterable, Iterator
from itertools import islice

import torch

from specdec.console import progress
from specdec.data.states import Example, StateStore
from specdec.decoding.engine import Engine
from specdec.decoding.request import Request, States
from specdec.decoding.settings import Settings

_CHUNK_TOKENS = 16_384  # of sources, sorted and decoded together; also the most work that a kill can lose
_MARGIN = 20  # tokens that an output may have beyond twice its source's, unless the model has a limit of its own


def collect_states(
    engine: Engine, settings: Settings, sources: Iterable[list[int]], store: StateStore, seconds: float, space: float
) -> None:
    """Fill `store` until the sources, the `seconds` or the bytes of `space` run out. It goes on after a kill."""
    summary, full = store.summary, False
    waiting = islice(sources, summary.sources, None)
    with progress("Generating states (sources)", None, summary.sources) as advance:
        while not (summary.finished or full) and (summary.seconds < seconds or not summary.examples):
            # A slow model must not overrun its time, so chunks start small and follow its pace.
            pace = summary.vectors / summary.seconds if summary.seconds else 0
            chunk = list(_first_tokens(waiting, min(_CHUNK_TOKENS, max(1024, pace * (seconds - summary.seconds) / 3))))
            if not chunk:
                break
            begun, requests = time.monotonic(), engine.requests(chunk, settings, margin=_MARGIN)
            for request in requests:
                request.states = States(lasting=True)
            engine.run(requests, advance)
            examples, used = [], store.bytes
            for example in map(_example, requests):
                used += 2 * (example.encoded.numel() + example.states.numel())
                if full := used > space:
                    break
                examples.append(example)
            store.append(examples, len(chunk), time.monotonic() - begun)
    store.finish()


def _first_tokens(sources: Iterator[list[int]], tokens: float) -> Iterator[list[int]]:
    for source in sources:
        yield source
        tokens -= len(source)
        if tokens <= 0:
            return


def _example(request: Request) -> Example:
    assert request.states is not None
    states = torch.stack(request.states.target[: len(request.tokens)])
    return Example(
        states[:0] if request.states.source is None else request.states.source,
        states,
        [request.prompt[-1], *request.tokens],
    )
