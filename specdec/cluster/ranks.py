"""What ranks do together: share work out, gather its results, and have one of them do what is needed once."""

import time
import uuid
from collections.abc import Callable, Sequence
from dataclasses import dataclass, replace
from pathlib import Path
from typing import TYPE_CHECKING, Any, TypeVar

from torch import distributed

from specdec.errors import SpecDecError
from specdec.storage.files import write_text

if TYPE_CHECKING:
    from lightning import Trainer

T = TypeVar("T")

_SHOWING_SECONDS = 20  # that a network file system may take to show a new file


@dataclass(frozen=True)
class Ranks:
    """This process among those that share a task. `Ranks()` is one on its own."""

    rank: int = 0
    size: int = 1
    per_node: int = 1
    devices: tuple[int, ...] = ()  # the GPU of each rank on a node; none on CPUs
    group: Any = None  # carries Python objects, over gloo
    local_rank: int = 0  # among those of its node
    node: int = 0

    @classmethod
    def from_trainer(cls, trainer: "Trainer") -> "Ranks":
        """The ranks of any Lightning Trainer, over its own process group. Call it once that is set up, as in a hook."""
        devices = tuple(trainer.device_ids) if trainer.strategy.root_device.type == "cuda" else ()
        place = {"local_rank": trainer.local_rank, "node": trainer.node_rank}
        return cls(trainer.global_rank, trainer.world_size, trainer.num_devices, devices, **place)

    @property
    def first(self) -> bool:
        """Whether this is the rank that logs, prints and writes results."""
        return self.rank == 0

    @property
    def nodes(self) -> int:
        return self.size // self.per_node

    def counted(self) -> "Ranks":
        """These ranks with the number on a node that they find by asking each other. Uneven nodes are refused."""
        places = self.gather(self.local_rank)
        per_node = max(places) + 1
        if sorted(places) != sorted(rank % per_node for rank in range(self.size)) or self.size % per_node:
            raise SpecDecError(f"The nodes do not run as many ranks each: the local ranks are {places}.")
        if per_node == self.per_node:
            return self
        devices = tuple(range(per_node)) if self.devices else ()
        return replace(self, per_node=per_node, devices=devices, node=self.rank // per_node)

    def gather(self, value: T) -> list[T]:
        """Every rank's `value`, in the order of ranks, on every rank."""
        values = [value] * self.size
        if self.size > 1:
            distributed.all_gather_object(values, value, self.group)
        return values

    def barrier(self) -> None:
        self.gather(None)

    def share(self, items: Sequence[T]) -> list[T]:
        """This rank's part of `items`, which may be empty. Nothing is repeated to even the parts out."""
        return list(items[self.rank :: self.size])

    def collect(self, results: Sequence[T]) -> list[T]:
        """The results for every rank's `share`, in the order of the whole, on every rank."""
        shares = self.gather(list(results))
        return [shares[index % self.size][index // self.size] for index in range(sum(map(len, shares)))]

    def once(self, work: Callable[[], T]) -> T:
        """Do `work` on the first rank. Every rank gets its result, or its `SpecDecError`."""
        outcome: Any = None
        if self.first:
            try:
                outcome = work()
            except SpecDecError as error:
                outcome = error
        outcome = self.gather(outcome)[0]
        if isinstance(outcome, SpecDecError):
            raise outcome
        return outcome

    def first_then_all(self, work: Callable[[], T]) -> T:
        """Do `work` on every rank, but let the first finish it alone: it fills the caches that the others read."""
        done: list[T] = []
        self.once(lambda: done.append(work()))
        return done[0] if done else work()

    def require_shared(self, folder: Path, setting: str) -> None:
        """Refuse a `folder` that is not the same one on every node."""
        if self.nodes == 1:
            return
        marker = folder / self.once(lambda: f".shared-{uuid.uuid4().hex}")
        self.once(lambda: write_text(marker, ""))
        deadline = time.monotonic() + _SHOWING_SECONDS
        while not marker.exists() and time.monotonic() < deadline:
            time.sleep(0.5)
        seen = self.gather(marker.exists())
        self.once(marker.unlink)
        if not all(seen):
            raise SpecDecError(f"The nodes do not share {folder}. Put {setting} on a file system that they all mount.")
