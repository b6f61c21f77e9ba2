"""Running a task on several ranks: started here for `trainer.devices=N`, or already started by torchrun or SLURM.

Lightning's own launcher runs the command line again in each child, and only once training starts. Ours hands each
child the one job's config, before any data is made, so distillation and evaluation have ranks too.
"""

import logging
import multiprocessing
import os
import sys
import tempfile
import threading
import time
import uuid
from collections.abc import Callable, Iterator, Sequence
from contextlib import contextmanager
from dataclasses import dataclass, replace
from datetime import timedelta
from multiprocessing.connection import Connection, wait
from multiprocessing.process import BaseProcess
from pathlib import Path
from typing import Any, TypeVar

import torch
from torch import distributed

from specdec.config import Config
from specdec.console import log_to_stderr
from specdec.errors import SpecDecError
from specdec.storage.files import write_text

T = TypeVar("T")

_TIMEOUT = timedelta(minutes=30)  # for all ranks to arrive, and for a step of training
_PATIENCE = timedelta(days=7)  # for a rank that is tokenising or decoding; one that dies closes its connections
_GRACE_SECONDS = 20  # for a process to notice by itself that another has failed


@dataclass(frozen=True)
class Ranks:
    """This process among those that share a task. `Ranks()` is one on its own."""

    rank: int = 0
    size: int = 1
    per_node: int = 1
    devices: tuple[int, ...] = ()  # the GPU of each rank on a node; none on CPUs
    group: Any = None  # carries Python objects, over gloo

    @property
    def first(self) -> bool:
        """Whether this is the rank that logs, prints and writes results."""
        return self.rank == 0

    @property
    def local_rank(self) -> int:
        return self.rank % self.per_node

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
        if self.size == self.per_node:
            return
        marker = folder / self.once(lambda: f".shared-{uuid.uuid4().hex}")
        self.once(lambda: write_text(marker, ""))
        deadline = time.monotonic() + _GRACE_SECONDS  # a network file system can be slow to show a new file
        while not marker.exists() and time.monotonic() < deadline:
            time.sleep(0.5)
        seen = self.gather(marker.exists())
        self.once(marker.unlink)
        if not all(seen):
            raise SpecDecError(f"The nodes do not share {folder}. Put {setting} on a file system that they all mount.")


def launch(config: Config, work: Callable[..., T], **own: Any) -> T:
    """Call `work(config, ranks, **own)` on every rank, with `config.device` set to that rank's device.

    `work` is a function of a module. Ranks that are started here call it without `own`; the first always has it.
    """
    ranks, address, started = _place(config)
    if ranks.size == 1:
        return work(_on_device(config, ranks), ranks, **own)
    threads = torch.get_num_threads()
    if not started:
        config = replace(config, threads=config.threads or max(1, threads // ranks.per_node))
    with tempfile.TemporaryDirectory(prefix="specdec-") as folder:
        address = address or f"file://{Path(folder) / 'rendezvous'}"
        others = [] if started else [replace(ranks, rank=ranks.rank + n) for n in range(1, ranks.per_node)]
        try:
            with _children([(config, work, other, address) for other in others]):
                return _join(config, work, ranks, address, **own)
        finally:
            torch.set_num_threads(threads)


def _place(config: Config) -> tuple[Ranks, str | None, bool]:
    """This process's rank, where the ranks meet if not in a file, and whether a launcher has started them all."""
    options, environment = config.trainer, os.environ
    on_gpus = options.get("accelerator") != "cpu" and config.device != "cpu" and torch.cuda.is_available()
    devices, nodes = _devices(options.get("devices"), on_gpus), options.get("num_nodes")
    if nodes is not None and (not isinstance(nodes, int) or nodes < 1):
        raise SpecDecError(f"trainer.num_nodes must be a whole number of at least 1, not {nodes!r}.")

    address: str | None = "env://"
    if launched := _launched():
        rank, size, per_node, address = launched
        if size % per_node:
            raise SpecDecError(f"{size} ranks do not spread evenly over the nodes. Start as many on each.")
        if len(devices) not in (1, per_node) or nodes not in (None, size // per_node):
            raise SpecDecError(
                f"The launcher started {per_node} ranks on each of {size // per_node} nodes, which is not what "
                "trainer.devices and trainer.num_nodes say. Leave those two out."
            )
        devices = devices if len(devices) == per_node else list(range(per_node))
    elif nodes in (None, 1):
        rank, size, address = 0, len(devices), None
    else:
        node = environment.get("NODE_RANK", "")
        if not (node.isdecimal() and int(node) < nodes and {"MASTER_ADDR", "MASTER_PORT"} <= environment.keys()):
            raise SpecDecError(
                f"trainer.num_nodes={nodes} needs a launcher. Use torchrun or srun, or run this command on each node "
                f"with MASTER_ADDR, MASTER_PORT and NODE_RANK (0 to {nodes - 1}) set."
            )
        rank, size = int(node) * len(devices), nodes * len(devices)
    if on_gpus and max(devices) >= torch.cuda.device_count():
        raise SpecDecError(
            f"A rank needs GPU {max(devices)}, and this process sees {torch.cuda.device_count()}. Lower "
            "trainer.devices, or let every rank see all its node's GPUs (under SLURM, --gpus-per-node)."
        )
    return Ranks(rank, size, len(devices), tuple(devices) if on_gpus else ()), address, launched is not None


def _devices(asked: Any, on_gpus: bool) -> list[int]:
    if asked in ("auto", -1):
        return list(range(torch.cuda.device_count() if on_gpus else 1))
    if asked is None or (type(asked) is int and asked >= 1):
        return list(range(asked or 1))
    if on_gpus and isinstance(asked, list) and asked and all(type(index) is int and index >= 0 for index in asked):
        return asked
    raise SpecDecError(
        f"trainer.devices must be a number of at least 1, auto, or on GPUs a list such as [0,2], not {asked!r}."
    )


def _launched() -> tuple[int, int, int, str] | None:
    """The rank, the number of ranks in all and on a node, and their meeting place, under torchrun or SLURM."""
    environment = os.environ
    if int(environment.get("WORLD_SIZE") or 1) > 1 and "RANK" in environment:
        size = int(environment["WORLD_SIZE"])
        return int(environment["RANK"]), size, int(environment.get("LOCAL_WORLD_SIZE") or size), "env://"
    if int(environment.get("SLURM_NTASKS") or 1) > 1:
        from lightning.fabric.plugins.environments import SLURMEnvironment  # slow to import

        if SLURMEnvironment.detect():
            slurm = SLURMEnvironment()
            rank, size = slurm.global_rank(), slurm.world_size()
            per_node = -(-size // int(environment.get("SLURM_NNODES") or 1))
            if rank % per_node != slurm.local_rank():
                raise SpecDecError("SLURM has not numbered the tasks node by node. Set --ntasks-per-node.")
            return rank, size, per_node, f"tcp://{slurm.main_address}:{slurm.main_port}"
    return None


def _on_device(config: Config, ranks: Ranks) -> Config:
    if ranks.size > 1 and config.device not in ("auto", "cpu", "cuda"):
        raise SpecDecError(f"device={config.device} is one device, for {ranks.size} ranks. Set trainer.devices alone.")
    if ranks.devices and config.device in ("auto", "cuda"):
        return replace(config, device=f"cuda:{ranks.devices[ranks.local_rank]}")
    if config.device == "auto" and config.trainer.get("accelerator") == "cpu":
        return replace(config, device="cpu")
    return config


def _join(config: Config, work: Callable[..., T], ranks: Ranks, address: str, **own: Any) -> T:
    config = _on_device(config, ranks)
    if config.threads:
        torch.set_num_threads(config.threads)
    if not ranks.first:
        log_to_stderr(logging.ERROR)
    if ranks.devices:
        torch.cuda.set_device(config.device)
    try:
        backend = "nccl" if ranks.devices else "gloo"
        distributed.init_process_group(backend, address, _TIMEOUT, ranks.size, ranks.rank)
        ranks = replace(ranks, group=distributed.new_group(backend="gloo", timeout=_PATIENCE))
        result = work(config, ranks, **own)
        ranks.barrier()
        return result
    except RuntimeError as error:
        if not (isinstance(error, distributed.DistError) or "gloo" in str(error)):
            raise
        raise LostRankError(
            f"Rank {ranks.rank} cannot reach the other ranks ({str(error).splitlines()[0][:300]}). If one has "
            "stopped, its log says why. The same command goes on from what was saved."
        ) from error
    finally:
        if distributed.is_initialized():
            distributed.destroy_process_group()


class LostRankError(SpecDecError):
    """The fault is another rank's, or the network's."""


@contextmanager
def _children(jobs: list[tuple[Any, ...]]) -> Iterator[None]:
    """Run a process for each job beside this one. None outlives the block, and the block does not outlive them long."""
    context = multiprocessing.get_context("spawn")
    reader, writer = context.Pipe(duplex=False)
    children: list[BaseProcess] = [context.Process(target=_child, args=(writer, *job)) for job in jobs]
    over = threading.Event()

    def end() -> None:
        over.set()
        for child in children:
            if child.is_alive():
                child.kill()
                child.join()

    def watch() -> None:
        """A rank that waits for the others to arrive, or in NCCL, does not notice that one has died."""
        wait([child.sentinel for child in children])
        if not over.wait(_GRACE_SECONDS):
            print(reader.recv() if reader.poll() else "A rank has died, so the others stop.", file=sys.stderr)
            end()
            os._exit(1)

    try:
        for child in children:
            child.start()
        if children:
            threading.Thread(target=watch, daemon=True).start()
        yield
        over.set()
        for child in children:
            child.join(_GRACE_SECONDS)
    except LostRankError as error:
        if reader.poll(1):
            raise SpecDecError(reader.recv()) from error
        raise
    finally:
        end()


def _child(messages: Connection, *job: Any) -> None:
    def follow_parent() -> None:
        parent = multiprocessing.parent_process()
        assert parent is not None
        parent.join()
        os._exit(1)

    threading.Thread(target=follow_parent, daemon=True).start()
    try:
        _join(*job)
    except (KeyboardInterrupt, LostRankError):
        sys.exit(1)
    except SpecDecError as error:  # the parent prints it, unless it meets the same fault itself
        messages.send(str(error))
        sys.exit(1)
