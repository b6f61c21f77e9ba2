"""Continuous batching: waiting requests take the slots that finished ones leave."""

import threading
from collections import deque
from collections.abc import Iterable
from dataclasses import dataclass, field

from specdec.decoding.request import Request
from specdec.errors import QueueFullError

_SPARE = 2  # a call's first request may take the batch to this many times its limits, so that no call shuts others out


@dataclass(eq=False)
class Call:
    """Requests that came together. They share one place in the queue, and their `batch_size` counts only them."""

    blocking: bool = False  # a thread waits for it, which bounds such calls, so a full queue does not refuse it
    waiting: deque[Request] = field(default_factory=deque)
    num_done: int = 0
    error: BaseException | None = None  # of the first to fail


class Scheduler:
    """Calls take turns at the free slots. Any thread may add a request while a round is under way.

    max_batch, max_columns: the requests in a batch and the columns of their KV caches, unless `batch_size` is set.
    """

    def __init__(self, max_batch: int, max_columns: int, max_queued: int) -> None:
        self.max_batch, self.max_columns, self.max_queued = max_batch, max_columns, max_queued
        self.slots: list[tuple[Request, Call] | None] = []
        self.queue: dict[Call, None] = {}  # in the order of their turns
        self._lock = threading.Lock()

    @property
    def idle(self) -> bool:
        return not self.queue and not any(self.slots)

    def add(self, requests: Iterable[Request], call: Call) -> None:
        with self._lock:
            if len(self.queue) >= self.max_queued and call not in self.queue and not call.blocking:
                self.queue = {other: None for other in self.queue if _next_waiting(other)}
                if (count := sum(not other.blocking for other in self.queue)) >= self.max_queued:
                    raise QueueFullError(f"The queue is full: {count:,} calls wait. Try later, or raise max_queued.")
            call.waiting.extend(requests)
            self.queue[call] = None

    def schedule(self) -> list[Request]:
        """The batch for the next round. Requests keep their slots where they can, since a move copies a cache."""
        self.retire()
        if self.queue:
            with self._lock:
                self._admit()
        while None in self.slots:
            place = self.slots.index(None)
            self.slots[place] = self.slots[-1]
            del self.slots[-1]
        return [slot[0] for slot in self.slots if slot]

    def retire(self) -> None:
        """Free the slots of requests that have finished, failed or been aborted."""
        for place, slot in enumerate(self.slots):
            if slot and slot[0].done:
                request, call = slot
                request.states = request.states if request.states and request.states.lasting else None
                call.error, call.num_done, self.slots[place] = call.error or request.error, call.num_done + 1, None

    def _admit(self) -> None:
        running, counts, turns = [], dict.fromkeys(self.queue, 0), deque(self.queue)
        for request, call in filter(None, self.slots):
            running.append(request)
            counts[call] = counts.get(call, 0) + 1
        while turns:
            call = turns.popleft()
            if (first := _next_waiting(call)) is None:
                del self.queue[call]
            elif self._has_room(first, counts[call], running):
                self.slots.append(None)
                place = self.slots.index(None)
                self.slots[place] = first, call  # Ctrl-C cannot fall between these lines, which make no call
                del call.waiting[0], self.queue[call]
                self.queue[call] = None
                running.append(first)
                counts[call] += 1
                turns.append(call)
            elif not counts[call]:
                break  # nothing overtakes it, or a large request could wait for ever

    def _has_room(self, request: Request, own: int, running: list[Request]) -> bool:
        asked, spare = request.settings.batch_size, 1 if own else _SPARE
        if own >= (asked or self.max_batch) or len(running) >= max(asked or 0, spare * self.max_batch):
            return False
        if len(running) < spare or (asked and own == len(running)):
            return True
        # Every row of a cache is as long as its longest.
        batch = [*running, request]
        sources = len(batch) * max(one.source_length for one in batch)
        targets = sum(one.settings.num_beams for one in batch) * max(len(one.prompt) + one.limit for one in batch)
        return sources + targets <= spare * self.max_columns


def _next_waiting(call: Call) -> Request | None:
    """Requests that are done before their turn leave the queue here."""
    while call.waiting and call.waiting[0].done:
        call.error, call.num_done = call.error or call.waiting[0].error, call.num_done + 1
        del call.waiting[0]
    return call.waiting[0] if call.waiting else None
