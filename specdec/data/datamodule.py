"""The LightningDataModules: one for pairs that are prepared already, and those that fetch and prepare a corpus."""

from collections.abc import Iterator
from pathlib import Path
from typing import Any, NamedTuple

from lightning import LightningDataModule

from specdec.data.batching import Batch, batch_stream
from specdec.data.corpora.standard import open_split
from specdec.data.prepared import Prepared, chunks, cut, joint_vocabulary, prepare
from specdec.data.tokenizers import Tokenizer
from specdec.errors import unknown

_VALIDATION_CHUNK = 512


class Example(NamedTuple):
    source: list[int]
    reference: str


class _Loaders(LightningDataModule):
    train: Prepared
    valid: list[Example]

    def __init__(self, batch_tokens: int, seed: int) -> None:
        super().__init__()
        self.batch_tokens, self.seed = batch_tokens, seed

    def train_dataloader(self) -> Iterator[Batch]:
        """This rank's share of the stream, from where the updates made so far have left it."""
        trainer = self.trainer
        rank, ranks = self._place()
        used = trainer.global_step * trainer.accumulate_grad_batches * ranks if trainer else 0
        yield from batch_stream(self.train, self.batch_tokens, self.seed, used + rank, ranks)

    def val_dataloader(self) -> "_Chunks":
        return self._share(self.valid)

    def _share(self, examples: list[Example]) -> "_Chunks":
        """This rank's share of the examples. None is repeated to even the shares out."""
        rank, ranks = self._place()
        return _Chunks([chunk[rank::ranks] for chunk in chunks(examples, _VALIDATION_CHUNK)])

    def _place(self) -> tuple[int, int]:
        return (self.trainer.global_rank, self.trainer.world_size) if self.trainer else (0, 1)


class ParallelText(_Loaders):
    def __init__(self, train: Prepared, valid: list[Example], batch_tokens: int, seed: int) -> None:
        super().__init__(batch_tokens, seed)
        self.train, self.valid = train, valid


class Corpus(_Loaders):
    """A corpus by the names of its splits. The arguments are the `data` keys of the same names."""

    def __init__(
        self,
        train: str,
        valid: str,
        test: str,
        source: str,
        target: str,
        *,
        root: str | Path | None = None,
        tokenizer: Tokenizer | None = None,
        vocab_size: int = 32_000,
        max_length: int = 256,
        truncate: bool = False,
        batch_tokens: int = 4096,
        seed: int = 0,
    ) -> None:
        super().__init__(batch_tokens, seed)
        self.splits, self.sides, self.root = {"train": train, "valid": valid, "test": test}, (source, target), root
        self.tokenizer, self.vocab_size, self.max_length, self.truncate = tokenizer, vocab_size, max_length, truncate

    def setup(self, stage: str) -> None:
        """Downloads and prepares what `stage` needs. The cache's locks have one rank do that while the others wait."""
        if stage in ("fit", "validate"):
            self.valid = self._examples("valid")
        else:
            self.test = self._examples("test")
        if stage == "fit":
            train = open_split(self.splits["train"], self.sides, self.root)
            self.train = prepare(train, self.vocabulary(), self.max_length, self.truncate)

    def vocabulary(self) -> Tokenizer:
        """The tokenizer that was given, or else one learned from the training split."""
        if self.tokenizer is None:
            self.tokenizer = joint_vocabulary(open_split(self.splits["train"], self.sides, self.root), self.vocab_size)
        return self.tokenizer

    def test_dataloader(self) -> "_Chunks":
        return self._share(self.test)

    predict_dataloader = test_dataloader

    def _examples(self, name: str) -> list[Example]:
        """Every example, however long or empty."""
        pairs = list(open_split(self.splits[name], self.sides, self.root).pairs())
        sources = self.vocabulary().encode([source for source, _ in pairs])
        return [
            Example(cut(ids, self.max_length) if self.truncate else ids, reference)
            for ids, (_, reference) in zip(sources, pairs, strict=True)
        ]


class WMT(Corpus):
    """WMT14 English-German or WMT16 English-Romanian, in either direction."""

    def __init__(self, source: str = "en", target: str = "de", **options: Any) -> None:
        match sorted((source, target)):
            case ["de", "en"]:
                splits = "wmt14-en-de/train", "wmt14-en-de/newstest2013", "wmt14-en-de/newstest2014"
            case ["en", "ro"]:
                splits = "wmt16-en-ro/train", "wmt16-en-ro/newsdev2016", "wmt16-en-ro/newstest2016"
            case _:
                raise unknown("direction", f"{source}-{target}", ("en-de", "de-en", "en-ro", "ro-en"))
        super().__init__(*splits, source, target, **options)


class _Summaries(Corpus):
    folder: str
    fields: tuple[str, str]

    def __init__(self, *, max_length: int = 1024, truncate: bool = True, **options: Any) -> None:
        splits = f"{self.folder}/train", f"{self.folder}/validation", f"{self.folder}/test"
        super().__init__(*splits, *self.fields, max_length=max_length, truncate=truncate, **options)


class CnnDailyMail(_Summaries):
    folder, fields = "cnndm", ("article", "highlights")


class XSum(_Summaries):
    folder, fields = "xsum", ("document", "summary")


class _Chunks:
    """One loader of lists. Lightning would take a bare list of lists for several loaders."""

    def __init__(self, batches: list[list[Example]]) -> None:
        self.batches = batches

    def __iter__(self) -> Iterator[list[Example]]:
        return iter(self.batches)

    def __len__(self) -> int:
        return len(self.batches)
