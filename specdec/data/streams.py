"""Training loaders whose place follows from the updates made so far, so that a resumed run repeats no batch."""

import itertools
import random
from collections.abc import Callable, Collection, Iterator, Sized
from typing import Any

import numpy as np
import torch
from lightning import Trainer
from lightning.pytorch.utilities import CombinedLoader
from lightning.pytorch.utilities.seed import isolate_rng
from torch.utils.data import DataLoader, DistributedSampler, IterableDataset

from specdec.data.batching import batch_seed


class Stream:
    """One rank's share of all epochs laid end to end. It is endless, unless the Trainer counts epochs or their shares.

    batches: `batches(start, step)` yields the batches numbered `start`, `start + step`, ...
    per_epoch: returns the number of batches in one pass over the data.
    shared: whether the ranks share these batches out, or each has its own.
    """

    def __init__(
        self,
        trainer: Trainer,
        batches: Callable[[int, int], Iterator[Any]],
        per_epoch: Callable[[], int],
        shared: bool = True,
    ) -> None:
        self.trainer, self.batches, self.per_epoch = trainer, batches, per_epoch
        self.rank, self.ranks = (trainer.global_rank, trainer.world_size) if shared else (0, 1)

    def __iter__(self) -> Iterator[Any]:
        updates = 0 if self.trainer.overfit_batches else self.trainer.global_step  # type: ignore[attr-defined]
        yield from self.batches(updates * self.trainer.accumulate_grad_batches * self.ranks + self.rank, self.ranks)

    def __len__(self) -> int:
        """An epoch is rounded up to whole updates, so no rank runs out before another."""
        shares = (self.trainer.limit_train_batches, self.trainer.val_check_interval or 1)
        if self.trainer.max_epochs in (None, -1) and not any(0 < share < 1 for share in shares):
            raise TypeError("The stream is endless.")
        accumulated = self.trainer.accumulate_grad_batches
        return -(-self.per_epoch() // (accumulated * self.ranks)) * accumulated

    def state_dict(self) -> dict[str, Any]:
        """Tells Lightning that the loader resumes. The Trainer's own count of updates is all its state."""
        return {}

    def load_state_dict(self, state: dict[str, Any]) -> None:
        pass


def as_stream(loader: Any, trainer: Trainer, seed: int, share: bool) -> Any:
    """A user's loader as a `Stream`, if it is one pass of a known length. Any other is returned as it is.

    share: whether ranks share out the batches of a DataLoader that has no DistributedSampler.
    """
    iterable = isinstance(getattr(loader, "dataset", None), IterableDataset)
    if iterable or isinstance(loader, Stream | CombinedLoader | Collection) or not isinstance(loader, Sized):
        return loader
    if not len(loader):
        return loader

    def batches(start: int, step: int) -> Iterator[Any]:
        epoch, skipped = divmod(start, len(loader))
        passes = (_one_pass(loader, seed, number) for number in itertools.count(epoch))
        return itertools.islice(itertools.chain.from_iterable(passes), skipped, None, step)

    shared = share and isinstance(loader, DataLoader) and not isinstance(loader.sampler, DistributedSampler)
    return Stream(trainer, batches, loader.__len__, shared)


def _one_pass(loader: Any, seed: int, epoch: int) -> Iterator[Any]:
    """Whatever is random in the loader, be it the order or a batch's noise, follows from `seed` and the place."""
    for part in (loader, getattr(loader, "sampler", None)):
        if isinstance(generator := getattr(part, "generator", None), torch.Generator):
            generator.manual_seed(batch_seed(seed, epoch))
        if set_epoch := getattr(part, "set_epoch", None):
            set_epoch(epoch)
    batches = None
    for number in range(epoch * len(loader), (epoch + 1) * len(loader)):
        with isolate_rng(include_cuda=False):
            for seeder in (random.seed, np.random.seed, torch.default_generator.manual_seed):
                seeder(batch_seed(seed + 1, number))  # not the seed of the same batch's dropout
            batches = iter(loader) if batches is None else batches
            batch = next(batches)
        yield batch
