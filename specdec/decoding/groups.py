"""The requests of a batch that share a policy. Their logits are processed and judged together."""

from dataclasses import dataclass, field

import torch
from torch import Tensor

from specdec.decoding.beam import Beams, Candidate
from specdec.decoding.drafters.base import Draft
from specdec.decoding.logits_processors import PADDING, History
from specdec.decoding.policy import Policy, check_ids
from specdec.decoding.request import Request, Verdict, until_eos
from specdec.decoding.rules.base import Block
from specdec.errors import SpecDecError
from specdec.models.devices import upload, upload_rows


@dataclass
class Group:
    policy: Policy
    requests: list[Request] = field(default_factory=list)
    rows: list[int] = field(default_factory=list)  # theirs in the batch

    def select(self, batch: Tensor) -> Tensor:
        """This group's rows of a tensor."""
        return batch if len(self.rows) == batch.shape[0] else batch[upload(self.rows, batch.device)]

    def process(self, logits: Tensor, drafted: Tensor, sizes: list[int]) -> Tensor:
        """Apply the logits processors to (rows, positions, vocab). The last position follows all of `drafted`.

        A position past the size of its row's block is given the history of the block's end, which could occur.
        """
        if not self.policy.processors:
            return logits
        flat, history = logits.flatten(0, 1), self._history(drafted, sizes, logits.shape[1])
        for processor in self.policy.processors:
            shape, flat = flat.shape, processor(flat, history)
            if not (isinstance(flat, Tensor) and flat.shape == shape and flat.is_floating_point()):
                raise SpecDecError(f"The logits processor {processor!r:.60} must return logits like those it takes.")
        return flat.float().reshape(logits.shape)

    def verify(self, logits: Tensor, draft: Draft) -> list[Verdict]:
        """Judge each block by the rule, from the verifier's (rows, size + 1, vocab) logits."""
        sizes = [draft.sizes[row] for row in self.rows]
        size, tokens, probs = max(sizes), self.select(draft.tokens), draft.probs
        if size < draft.width:
            logits, tokens = logits[:, : size + 1], tokens[:, :size]
        logprobs = logits.log_softmax(-1) if self._scored else None
        block = Block(tokens, upload(sizes, logits.device))
        if self.policy.samples:
            uniforms = self.uniforms([count + 1 for count in sizes], size + 1, logits.device)
            block = block._replace(probs=None if probs is None else self.select(probs)[:, :size], uniforms=uniforms)
        judged = self.policy.rule.verify(self.process(logits, tokens, sizes), block)
        if self.requests[0].settings.rule is not None:
            _check_judgement(judged, logits)

        verdicts, eos = [], self.policy.eos
        for count, values in zip(sizes, torch.cat([tokens, *judged], dim=1).tolist(), strict=True):  # the one read
            drafted, passes, own = until_eos(values[:count], eos), values[size : 2 * size], values[2 * size :]
            kept = [*passes[: len(drafted)], 0].index(0)
            relaxed = [place for place in range(kept) if drafted[place] != own[place]]
            verdicts.append(Verdict(drafted, kept, until_eos([*drafted[:kept], own[kept]], eos), relaxed))
        if self.requests[0].settings.rule is not None:
            check_ids("What the rule returned", [verdict.tokens[-1] for verdict in verdicts], logits.shape[2])
        if logprobs is None:
            return verdicts
        written = upload_rows([verdict.tokens for verdict in verdicts], logits.device)
        scored = zip(verdicts, logprobs.gather(2, written[..., None])[..., 0].tolist(), strict=True)
        return [verdict._replace(logprobs=values[: len(verdict.tokens)]) for verdict, values in scored]

    def search(self, logits: Tensor) -> list[Beams]:
        """Take each beam search one token on, from the verifier's (rows, 1, vocab) logits."""
        searches = [request.beams for request in self.requests if request.beams is not None]
        count, vocab, eos = len(searches[0].running), logits.shape[2], self.policy.eos
        scores = logits.log_softmax(-1)
        logprobs = scores.reshape(len(searches), -1).clone() if self._scored else None
        scores = self.process(scores, logits.new_empty(len(logits), 0, dtype=torch.long), [0] * len(logits))[:, 0]
        scores += upload([[beam.score] for beams in searches for beam in beams.running], logits.device, torch.float32)
        # Enough candidates that `count` of them go on.
        best, choices = scores.reshape(len(searches), -1).topk(count * min(max(2, 1 + len(eos)), vocab))
        own = best.new_empty(*best.shape, 0) if logprobs is None else logprobs.gather(1, choices)[..., None]
        found, extended = zip(best.tolist(), choices.tolist(), own.tolist(), strict=True), []
        for request, beams, parts in zip(self.requests, searches, found, strict=True):
            candidates = (Candidate(score, at // vocab, at % vocab, own) for score, at, own in zip(*parts, strict=True))
            extended.append(beams.extended(candidates, request.settings, eos, request.limit - request.num_forced))
        return extended

    def uniforms(self, counts: list[int], width: int, device: torch.device) -> Tensor:
        """(rows, width): each request takes its count from its own stream, which its neighbours cannot shift."""
        drawn = []
        for request, count in zip(self.requests, counts, strict=True):
            assert request.random is not None
            drawn.append(request.random.random(count).tolist() + [0.0] * (width - count))
        return upload(drawn, device, torch.float32 if device.type == "mps" else torch.float64)

    @property
    def _scored(self) -> bool:
        return any(request.logprobs is not None for request in self.requests)

    def _history(self, drafted: Tensor, sizes: list[int], positions: int) -> History:
        rows, width = [(request, output) for request in self.requests for output in request.outputs], drafted.shape[1]
        length = max(len(request.prompt) + len(output) for request, output in rows) + width
        padded = [[PADDING] * (length - len(r.prompt) - len(output)) + r.prompt + output for r, output in rows]
        windows = torch.cat([upload(padded, drafted.device), drafted], dim=1).unfold(1, length, 1)  # one a place
        table = [
            (row, place, len(output) + place, request.num_forced, request.limit)
            for row, (request, output) in enumerate(rows)
            for place in (min(place, sizes[row]) for place in range(width + 1 - positions, width + 1))
        ]
        each, places, *counts = upload(table, drafted.device).unbind(1)
        return History(windows[each, places], *counts)


def group_by_policy(requests: list[Request]) -> list[Group]:
    groups: dict[str, Group] = {}
    row = 0
    for request in requests:
        group = groups.get(request.policy.key) or groups.setdefault(request.policy.key, Group(request.policy))
        group.requests.append(request)
        group.rows += range(row, row := row + request.settings.num_beams)
    return list(groups.values())


def _check_judgement(judged: object, logits: Tensor) -> None:
    rows, positions, _ = logits.shape
    wanted = [((rows, positions - 1), torch.bool), ((rows, positions), torch.long)]
    parts = judged if isinstance(judged, tuple | list) else ()
    if [(getattr(part, "shape", None), getattr(part, "dtype", None)) for part in parts] != wanted:
        raise SpecDecError("A rule must return two tensors: (batch, size) booleans, and (batch, size + 1) token ids.")
