"""The engine: requests go in with `add`, and each `step` is one round of draft, score, verify and advance."""

import logging
import math
import threading
from collections.abc import Callable, Iterator, Mapping, Sequence
from concurrent.futures import CancelledError
from contextlib import contextmanager
from functools import partial
from typing import Any

import torch
from torch import Tensor

from specdec.decoding.admission import MARGIN, new_request
from specdec.decoding.beam import Beams
from specdec.decoding.draft_length.auto import AutoDraftLength
from specdec.decoding.draft_length.costs import PassCost
from specdec.decoding.drafters.base import Draft, Drafter
from specdec.decoding.failures import out_of_memory, run_isolated
from specdec.decoding.graphs.round import GraphedRounds, defer, widths
from specdec.decoding.graphs.warming import stand_ins
from specdec.decoding.groups import Outcomes, group_by_policy
from specdec.decoding.loop import SharedLoop
from specdec.decoding.policy import Policy
from specdec.decoding.request import Request
from specdec.decoding.runner import CACHE_BYTES, ModelRunner
from specdec.decoding.scheduler import Call, Scheduler
from specdec.decoding.settings import Settings
from specdec.errors import SpecDecError
from specdec.models.backends.threads import renew_after_fork, thread_count
from specdec.models.devices import full_precision, total_memory, upload
from specdec.models.io.checkpoint import GenerationConfig
from specdec.models.transformer import Transformer

log = logging.getLogger(__name__)

MAX_QUEUED = 1024


class Engine:
    """A verifier and its drafter, serving requests from any thread. Token ids in, token ids out."""

    def __init__(
        self,
        verifier: Transformer,
        generation: GenerationConfig,
        drafter: Drafter | None = None,
        threads: int | None = None,
        max_queued: int = MAX_QUEUED,
    ) -> None:
        self.verifier, self.generation, self.drafter = verifier, generation, drafter
        self.threads, self.max_queued = threads, max_queued
        self.runner, self.cost = ModelRunner(verifier), PassCost.of(verifier)
        self.graphed = verifier.graphs and GraphedRounds(verifier.graphs, self.runner)
        self._auto: dict[tuple[int, bool], AutoDraftLength] = {}  # by drafter, and by whether it samples
        self._suspects: list[Request] = []  # those that the round is at work on, should it fail
        self._said: set[str] = set()
        self._start()
        renew_after_fork(self, Engine._start)

    def _start(self) -> None:
        # Enough requests to keep the device's arithmetic busy, as far as their caches allow.
        max_batch = 32 if self.verifier.device.type == "cpu" else 128
        self.scheduler = Scheduler(max_batch, CACHE_BYTES // self.runner.column_bytes, self.max_queued)
        self._loop, self._stepping = SharedLoop(), threading.Lock()

    def add(self, *requests: Request, call: Call | None = None) -> None:
        """Queue requests, as a call of their own or as part of `call`. A full queue raises `QueueFullError`."""
        self.scheduler.add(requests, call or Call())

    def abort(self, *requests: Request) -> None:
        """Their slots are free in the next round."""
        for request in requests:
            if not request.done:
                request.error = CancelledError()

    def step(self) -> list[Request]:
        """Run one round, and return the requests that moved. One that failed has its `error`."""
        with self._computing():
            batch = self.scheduler.schedule()
            if batch:
                run_isolated(self._round, batch, self._recover)
            self.scheduler.retire()
        return batch

    def _round(self, requests: list[Request]) -> None:
        """Plain decoding and beam search are this same round, with empty blocks."""
        requests = self._prefill(requests)
        if not requests:
            return
        groups = group_by_policy(requests)
        graphed = self.graphed if self.graphed and self.graphed.covers(groups) else None
        draft, auto = self._draft(requests, deferred=graphed is not None)
        if graphed:  # all that follows, and the drafter's network too, in one launch
            width = next(width for width in widths(requests, self.drafter) if width >= draft.width)
            outcomes, hidden = graphed.run(groups[0], draft, self._rollback(requests), width)
        else:
            hidden = self._score(requests, draft)
            logits, outcomes = self.verifier.logits(hidden), {}  # (rows, block + 1, vocab)
            for group in groups:
                self._suspects = group.requests
                outcomes |= group.verify(logits, draft)
        self._advance(requests, outcomes, hidden)
        if auto is not None:
            auto.learn(outcomes)

    def _prefill(self, requests: list[Request]) -> list[Request]:
        """Bring new requests into the KV cache. Returns those with something to write: the rest only score."""
        self._suspects = requests
        for request, encoded, hidden in self.runner.assign(requests):
            if request.states is not None:
                request.states.source, request.states.target = encoded, [] if hidden is None else [*hidden]
            if request.logprobs is not None and hidden is not None and len(request.logprobs) < len(request.tokens):
                tokens = upload(request.tokens, hidden.device)[:, None]
                request.logprobs = self.verifier.logits(hidden).log_softmax(-1).gather(1, tokens)[:, 0].tolist()
            if len(request.tokens) == request.limit:
                request.finish_reason = request.ending(request.tokens[-1], request.limit)
        writing = [request for request in requests if request.finish_reason is None]
        if writing:
            self.runner.assign(writing)
        return writing

    def _draft(self, requests: list[Request], deferred: bool) -> tuple[Draft, AutoDraftLength | None]:
        """A block for each row, and what chose their lengths if the requests left that open."""
        drafter, auto, rows = self.drafter, None, sum(request.settings.num_beams for request in requests)
        drafting = self._suspects = [request for request in requests if request.block_size != 0]
        draft = None
        if drafter is not None and drafting:
            propose = partial(defer, drafter) if deferred else drafter.draft
            # Beside a fixed block the pass is that wide anyway, so the others fill it.
            if widest := max(request.block_size or 0 for request in drafting):
                sizes = [request.room(request.block_size or widest) for request in drafting]
                draft = propose(drafting, sizes, None) if any(sizes) else None
            else:
                auto = self._auto_length(drafter, any(request.policy.samples for request in drafting))
                draft = auto.draft(drafting, rows, propose)
        if draft is None:
            return Draft.empty(rows, self.verifier.device), auto
        if len(drafting) < rows:
            drafts = [request.block_size != 0 for request in requests for _ in range(request.settings.num_beams)]
            draft = draft.spread(drafts)
        return draft, auto

    def _score(self, requests: list[Request], draft: Draft) -> Tensor:
        """The verifier's one pass: its hidden states at each position of each block, and after it."""
        last, block = self._rollback(requests), draft.to(self.verifier.device).tokens
        return self.runner.forward(torch.cat([last, block], dim=1) if draft.width else last)

    def _rollback(self, requests: list[Request]) -> Tensor:
        """Cut each row's KV cache back to before its last token, which is all that rejecting takes. Returns those."""
        self._suspects = requests
        rows = [(request.prompt, output) for request in requests for output in request.outputs]
        self.runner.rollback([len(prompt) + len(output) - 1 for prompt, output in rows])
        return upload([(output or prompt)[-1:] for prompt, output in rows], self.verifier.device)

    def _advance(self, requests: list[Request], outcomes: Outcomes, hidden: Tensor) -> None:
        self._suspects, row, parents = requests, 0, dict[int, int]()
        for request in requests:
            outcome = outcomes[request]
            if isinstance(outcome, Beams):
                parents |= {row + beam: row + parent for beam, parent in enumerate(outcome.parents)}
                request.advance_beams(outcome)
            else:
                if request.states is not None:
                    request.states.target[len(request.tokens) :] = hidden[row].unbind()
                request.advance(outcome)
            row += request.policy.num_beams
        self.runner.fork(parents)

    @contextmanager
    def _computing(self) -> Iterator[None]:
        with self._stepping, thread_count(self.threads), torch.inference_mode(), full_precision(self.verifier.device):
            yield

    def _recover(self) -> list[Request]:
        """After a round that did not end, which may have left a cache half written. Returns whom it was at work on."""
        self.runner.clear()
        return self._suspects

    def _auto_length(self, drafter: Drafter, samples: bool) -> AutoDraftLength:
        if (id(drafter), samples) not in self._auto:
            self._auto[id(drafter), samples] = AutoDraftLength(drafter, self.cost, samples, self.verifier.device)
        return self._auto[id(drafter), samples]

    # The rest makes requests, and waits for them.

    def settings(self, given: Mapping[str, Any]) -> Settings:
        """The settings that `given` makes of the checkpoint's, checked against this verifier and drafter."""
        settings, architecture = Settings.resolve(given, self.generation.defaults), self.verifier.architecture
        settings.shape(self.generation)  # refuses an unknown language before any work
        if self.drafter is None and (settings.beta > 1 or settings.lenience < 1):
            raise SpecDecError("beta and lenience judge drafted tokens, and there is no drafter. Load one.")
        if self.drafter is None and settings.block_size not in ("auto", 0):
            raise SpecDecError("block_size counts drafted tokens, and there is no drafter. Load one.")
        if settings.num_beams > 1:
            row_bytes = 64 * self.runner.column_bytes + 12 * architecture.vocab_size  # a short output, and its logits
            if settings.num_beams * row_bytes > total_memory(self.verifier.device):
                raise out_of_memory(f"{settings.num_beams:,} beams")
            if self.drafter is not None and settings.block_size != 0:
                self._say_once("Beam search runs without the drafter.")
        if given.get("tau") is not None and settings.beta == 1:
            self._say_once("tau has no effect while beta is 1.")
        if (settings.max_new_tokens or 0) > (positions := architecture.max_positions):
            self._say_once(f"This model has {positions} positions, so outputs end there, before max_new_tokens.")
        return settings

    def policy(self, settings: Settings) -> Policy:
        return Policy(settings, settings.shape(self.generation), self.verifier.architecture.vocab_size)

    def requests(
        self, sources: Sequence[list[int]], settings: Settings, indices: Sequence[int] = (), margin: int = MARGIN
    ) -> list[Request]:
        """A request for each source, or for each sample of it. `indices` are the sources' in the whole input."""
        policy, architecture = self.policy(settings), self.verifier.architecture
        return [
            new_request(source, settings, policy, architecture, self.drafter, (index, sample), margin)
            for source, index in zip(sources, indices or range(len(sources)), strict=True)
            for sample in range(settings.num_return_sequences if settings.do_sample else 1)
        ]

    def generate(self, sources: Sequence[list[int]], settings: Settings, margin: int = MARGIN) -> list[Request]:
        return self.run(self.requests(sources, settings, margin=margin))

    def run(self, requests: list[Request], progress: Callable[[int], None] | None = None) -> list[Request]:
        """Decode `requests` in place, telling `progress` how many more are done. The first to fail ends them all."""
        call, reported = Call(blocking=True), 0
        try:
            self.add(*longest_first(requests), call=call)
            while reported < len(requests) and call.error is None:
                wanted = reported + 1 if progress else len(requests)
                self.run_until(lambda: call.num_done >= wanted or call.error is not None)  # noqa: B023
                reported, more = call.num_done, call.num_done - reported
                if progress:
                    progress(more)
        finally:
            self.abort(*requests)
        if call.error is not None:
            raise call.error
        return requests

    def wait(self, requests: list[Request], rounds: float = math.inf) -> None:
        """Until each of these added requests is done, or has had that many rounds. Raises what one failed of."""
        self.run_until(lambda: all(request.done or request.rounds >= rounds for request in requests))
        for request in requests:
            if request.error is not None:
                raise request.error

    def run_until(self, ready: Callable[[], bool]) -> None:
        """Step, or wait while another thread does, until `ready()`."""
        with thread_count(self.threads):
            self._loop.run_until(ready, self.step)

    def calibrate(self) -> None:
        """Measure now what `block_size="auto"` would otherwise measure in its first call."""
        if self.drafter is not None:
            with thread_count(self.threads):
                self.cost.seconds(1, 1)
                self.drafter.seconds(1, 1)

    def warm_up(self, sources: Sequence[list[int]], settings: Settings) -> None:
        """On a GPU, capture every graph that decoding `sources` can need, so that no timing includes a capture."""
        requests = self.requests(sources, settings)
        if not (requests and self.graphed and self.graphed.covers(group_by_policy(requests))):
            return
        self.calibrate()
        with self._computing():
            for batch, draft, width in stand_ins(requests, self.drafter, self.scheduler.max_batch):
                [group] = group_by_policy(self._prefill(batch))
                self.graphed.run(group, draft, self._rollback(batch), width)
            batch_size = min(len(requests), settings.batch_size or self.scheduler.max_batch)
            for runner in self.graphed.runners:
                runner.warm_up_encoder([len(request.source) for request in requests], batch_size)

    def clear(self) -> None:
        """Free the KV caches, which otherwise stay as large as the largest batch has made them."""
        with self._stepping:
            self.runner.clear()
            if self.graphed:
                self.graphed.clear()
            if self.drafter is not None:
                self.drafter.clear()

    def _say_once(self, message: str) -> None:
        if message not in self._said:
            self._said.add(message)
            log.warning(message)


def longest_first(requests: list[Request]) -> list[Request]:
    """The order in which a batch has least padding, and ends with its shortest work."""
    return sorted(requests, key=lambda request: -len(request.source))
