"""The decoded examples of a validation or a test, brought together from all ranks with none counted twice."""

from typing import Any, NamedTuple

from torch.utils.data import DistributedSampler

from specdec.cluster.ranks import Ranks
from specdec.data.datamodule import Example
from specdec.decoding.request import Request
from specdec.errors import SpecDecError


class Decoded(NamedTuple):
    example: Example
    output: str
    request: Request


def check_examples(batch: Any) -> None:
    if not (isinstance(batch, list | tuple) and all(isinstance(example, Example) for example in batch)):
        raise SpecDecError(
            "A validation or test batch must be a list of specdec.data.datamodule.Example. "
            "Give a DataLoader of them collate_fn=list."
        )


def gather_once(ranks: Ranks, own: list[Decoded], loader: Any) -> list[Decoded]:
    """What every rank has decoded from its `loader`, on every rank."""
    sampler = getattr(loader, "sampler", None)
    if isinstance(sampler, DistributedSampler):  # it ends the shorter shares with examples that other ranks have
        own = own[: len(range(sampler.rank, len(loader.dataset), sampler.num_replicas))]
    shares = ranks.gather(own)
    examples = [[one.example for one in share] for share in shares]
    if all(share == examples[0] for share in examples):  # a loader that gives every rank everything
        return shares[0]
    return [one for share in shares for one in share]
