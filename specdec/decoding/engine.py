"""A verifier and its drafter: turns sources and settings into a run of the right loop."""

import logging
from collections.abc import Iterator, Mapping, Sequence
from dataclasses import replace
from typing import Any

import numpy as np
import torch

from specdec.decoding.beam import run_beams
from specdec.decoding.blocks import Blocks, FixedBlocks
from specdec.decoding.draft_length.auto import AutoBlocks
from specdec.decoding.draft_length.costs import PassCost
from specdec.decoding.draft_length.experience import Experience
from specdec.decoding.drafters.autoregressive import AutoregressiveDrafter
from specdec.decoding.drafters.base import Drafter
from specdec.decoding.drafters.spec import BlockDrafter
from specdec.decoding.job import Job
from specdec.decoding.logits_processors import Constraints
from specdec.decoding.loop import keeping_states, run_rounds, run_unverified
from specdec.decoding.request import Request
from specdec.decoding.rules.greedy import OnDevice, Relaxed, Rule, Strict
from specdec.decoding.rules.sampling import Sampling
from specdec.decoding.settings import Settings
from specdec.errors import SpecDecError
from specdec.models.devices import full_precision
from specdec.models.io.checkpoint import GenerationConfig, Network
from specdec.models.transformer import Transformer

log = logging.getLogger(__name__)

_MARGIN = 256
_CACHE_BYTES = 2 << 30  # what the default batch size lets the verifier's caches reach


def drafter_for(network: Network) -> AutoregressiveDrafter | BlockDrafter:
    return AutoregressiveDrafter(network) if isinstance(network, Transformer) else BlockDrafter(network)


class Engine:
    """Each call has its own caches, so calls may overlap, and one that fails leaves nothing behind."""

    def __init__(self, verifier: Transformer, generation: GenerationConfig, drafter: Drafter | None = None) -> None:
        self.verifier, self.generation, self.drafter = verifier, generation, drafter
        self.cost = PassCost.of(verifier)
        self.on_device = verifier.device.type != "cpu"
        self._experience = {sampling: Experience() for sampling in (False, True)}
        self._said: set[str] = set()

    @property
    def drafter_decodes_alone(self) -> bool:
        return isinstance(self.drafter, AutoregressiveDrafter | BlockDrafter)

    def calibrate(self) -> None:
        """Measure now what `block_size="auto"` would otherwise measure in its first call."""
        if self.drafter is not None:
            self.cost.seconds(1, 1)
            self.drafter.seconds(1, 1)

    def settings(self, given: Mapping[str, Any]) -> Settings:
        settings = Settings.resolve(given, self.generation.defaults)
        settings.shape(self.generation)  # refuses an unknown language before any work
        if self.drafter is None and (settings.beta > 1 or settings.lenience < 1):
            raise SpecDecError("beta and lenience judge drafted tokens, and there is no drafter. Load one.")
        if self.drafter is None and settings.block_size not in ("auto", 0):
            raise SpecDecError("block_size counts drafted tokens, and there is no drafter. Load one.")
        if self.drafter is not None and settings.num_beams > 1 and settings.block_size != 0:
            self._say_once("Beam search runs without the drafter.")
        if given.get("tau") is not None and settings.beta == 1:
            self._say_once("tau has no effect while beta is 1.")
        positions = self.verifier.architecture.max_positions
        if (settings.max_new_tokens or 0) > positions:
            self._say_once(f"This model has {positions} positions, so outputs end there, before max_new_tokens.")
        return settings

    def rows(
        self, sources: Sequence[list[int]], settings: Settings, indices: Sequence[int] = (), margin: int = _MARGIN
    ) -> list[Request]:
        """A row for each source. Its random stream comes from the seed and its index in the whole input.

        With no `max_new_tokens`, an output may be twice as long as its source, and `margin` tokens more.
        """
        architecture, generation = self.verifier.architecture, settings.shape(self.generation)
        rows = []
        for ids in sources:
            lead = ids if architecture.prompted else [generation.start]
            stated = settings.max_new_tokens or (generation.total_length and max(1, generation.total_length - len(ids)))
            limit = stated or settings.min_new_tokens + margin + 2 * len(ids)
            rows.append(Request(ids, min(limit, architecture.max_positions - len(lead) + 1), lead))
        if settings.do_sample:
            for row, index in zip(rows, indices or range(len(rows)), strict=True):
                row.random = np.random.default_rng(None if settings.seed is None else [settings.seed, index])
        return rows

    def generate(
        self, sources: Sequence[list[int]], settings: Settings, verify: bool = True, margin: int = _MARGIN
    ) -> list[Request]:
        rows = self.rows(sources, settings, margin=margin)
        with torch.inference_mode(), full_precision(self.verifier.device):
            for _ in self._steps(rows, settings, verify) if rows else ():
                pass
        return rows

    def rounds(self, rows: list[Request], settings: Settings, verify: bool = True) -> Iterator[list[Request]]:
        """Decode `rows` in place, and yield the batch after each round. Without `verify`, the drafter writes alone."""
        steps = self._steps(rows, settings, verify)
        while rows:
            # Entered for each round, so that the caller's own code between rounds runs in the caller's modes.
            with torch.inference_mode(), full_precision(self.verifier.device):
                batch = next(steps, None)
            if batch is None:
                return
            yield batch

    def _steps(self, rows: list[Request], settings: Settings, verify: bool) -> Iterator[list[Request]]:
        waiting = sorted(rows, key=lambda row: -len(row.source))
        if not verify and settings.block_size == 0:  # which turns drafting off, and here nothing else writes
            settings = replace(settings, block_size="auto")
        job = self._job(waiting, settings)
        if not verify:
            if self.drafter is None or not self.drafter_decodes_alone:
                raise SpecDecError("Only a drafter with its own encoder can decode alone. Set drafter.path to one.")
            yield from run_unverified(self.drafter.begin(job), waiting, job)
        elif settings.num_beams > 1:
            yield from run_beams(self.verifier, waiting, job, settings)
        elif self.drafter is not None and self.drafter.reads_states and job.largest_block:
            yield from keeping_states(run_rounds(self.verifier, self._blocks(job, settings), waiting, job), waiting)
        else:
            yield from run_rounds(self.verifier, self._blocks(job, settings), waiting, job)

    def _job(self, rows: list[Request], settings: Settings) -> Job:
        longest_source, longest_target = max(len(row.source) for row in rows), max(row.seen + row.limit for row in rows)
        batch_size = settings.batch_size or self._batch_size(longest_source + settings.num_beams * longest_target)
        if self.drafter is None:
            block = 0
        elif isinstance(settings.block_size, str):
            block = self.drafter.largest_block if _adapts(settings) else self.drafter.block_size
        else:
            block = settings.block_size
        generation = settings.shape(self.generation)
        return Job(
            rule=_rule(settings, self.on_device),
            on_device=self.on_device,
            constraints=Constraints(settings, generation),
            prompted=self.verifier.architecture.prompted,
            eos=frozenset(generation.eos),
            vocab_size=self.verifier.architecture.vocab_size,
            batch_size=min(batch_size, len(rows)),
            longest_source=longest_source,
            longest_target=longest_target,
            largest_block=min(block, longest_target),
        )

    def _batch_size(self, columns: int) -> int:
        """Enough rows to keep the device's arithmetic busy, as far as their caches allow."""
        column_bytes = self.verifier.new_cache(1, 1).states[..., 0, :].nbytes
        return max(1, min(32 if self.verifier.device.type == "cpu" else 128, _CACHE_BYTES // (columns * column_bytes)))

    def _blocks(self, job: Job, settings: Settings) -> Blocks:
        if self.drafter is None or not job.largest_block:
            return FixedBlocks(None, 0)
        if _adapts(settings):
            return AutoBlocks(self.drafter, self.cost, self._experience[settings.do_sample], job)
        return FixedBlocks(self.drafter.begin(job), job.largest_block)

    def _say_once(self, message: str) -> None:
        if message not in self._said:
            self._said.add(message)
            log.warning(message)


def _adapts(settings: Settings) -> bool:
    """Whether the block size may follow measured costs: only where it cannot change what a user can repeat."""
    seeded = settings.do_sample and (settings.seed is not None or settings.lenience < 1)
    return settings.block_size == "auto" and settings.beta == 1 and not seeded


def _rule(settings: Settings, on_device: bool) -> Rule:
    if settings.do_sample:
        return Sampling(settings.temperature, settings.top_k, settings.top_p, settings.lenience)
    if on_device:
        return OnDevice(settings.beta, settings.tau)
    return Strict() if settings.beta == 1 else Relaxed(settings.beta, settings.tau)
