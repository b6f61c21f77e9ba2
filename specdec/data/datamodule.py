"""The LightningDataModule for parallel text."""

from collections.abc import Iterator
from typing import NamedTuple

from lightning import LightningDataModule

from specdec.data.batching import Batch, batch_stream
from specdec.data.prepared import Prepared, chunks

_VALIDATION_CHUNK = 512


class Example(NamedTuple):
    source: list[int]
    reference: str


class ParallelText(LightningDataModule):
    def __init__(self, train: Prepared, valid: list[Example], batch_tokens: int, seed: int) -> None:
        super().__init__()
        self.train, self.valid = train, valid
        self.batch_tokens, self.seed = batch_tokens, seed

    def train_dataloader(self) -> Iterator[Batch]:
        """This rank's share of the stream, from where the updates made so far have left it."""
        trainer = self.trainer
        assert trainer is not None
        used = trainer.global_step * trainer.accumulate_grad_batches * trainer.world_size
        yield from batch_stream(
            self.train, self.batch_tokens, self.seed, used + trainer.global_rank, trainer.world_size
        )

    def val_dataloader(self) -> "_Chunks":
        """This rank's share of the examples. None is repeated to even the shares out."""
        trainer = self.trainer
        assert trainer is not None
        return _Chunks(
            [chunk[trainer.global_rank :: trainer.world_size] for chunk in chunks(self.valid, _VALIDATION_CHUNK)]
        )


class _Chunks:
    """One loader of lists. Lightning would take a bare list of lists for several loaders."""

    def __init__(self, batches: list[list[Example]]) -> None:
        self.batches = batches

    def __iter__(self) -> Iterator[list[Example]]:
        return iter(self.batches)

    def __len__(self) -> int:
        return len(self.batches)
