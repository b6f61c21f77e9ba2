"""Bans and penalties, with the meaning and order that `transformers` gives them.

They depend on the tokens before a position, so inside a block each position gets its own.
"""

from collections.abc import Iterable

import torch
from torch import Tensor

from specdec.decoding.request import Request
from specdec.decoding.settings import Settings
from specdec.models.io.checkpoint import GenerationConfig


class Constraints:
    def __init__(self, settings: Settings, generation: GenerationConfig) -> None:
        self.settings, self.generation = settings, generation
        self.active = bool(
            settings.min_new_tokens
            or settings.no_repeat_ngram_size
            or settings.repetition_penalty != 1
            or generation.forced_first is not None
            or generation.forced_last
            or generation.banned
            or generation.banned_first
        )

    def apply_within(self, scores: Tensor, rows: list[Request], blocks: list[list[int]]) -> None:
        """Change (rows, block + 1, vocab) in place: position n follows the first n tokens of its block."""
        if self.active:
            width = scores.shape[1]
            histories = (
                (index * width + n, row, row.tokens + block[:n])
                for index, (row, block) in enumerate(zip(rows, blocks, strict=True))
                for n in range(len(block) + 1)
            )
            self.apply(scores.view(-1, scores.shape[2]), histories)

    def apply_after(self, scores: Tensor, rows: list[Request], blocks: list[list[int]]) -> None:
        """Change (rows, vocab) in place, for the position after each row's block."""
        if self.active:
            pairs = enumerate(zip(rows, blocks, strict=True))
            self.apply(scores, ((index, row, row.tokens + block) for index, (row, block) in pairs))

    def apply(self, scores: Tensor, histories: Iterable[tuple[int, Request, list[int]]]) -> None:
        """Change (positions, vocab) in place, given (position, its row, the new tokens before it) for each."""
        penalty, vocab = self.settings.repetition_penalty, scores.shape[1]
        seen: list[int] = []  # these two index the flattened scores
        banned: list[int] = []
        forced: list[tuple[int, list[int]]] = []
        for position, row, tokens in histories:
            history = row.lead + tokens
            if only := self._forced(len(tokens), row.limit):
                forced.append((position, only))
                continue
            if penalty != 1:
                seen += [position * vocab + token for token in set(history)]
            banned += [position * vocab + token for token in self._banned(history, len(tokens)) if token < vocab]

        flat = scores.view(-1)
        if seen:
            index = torch.tensor(seen, device=scores.device)
            flat[index] = torch.where(flat[index] < 0, flat[index] * penalty, flat[index] / penalty)
        if banned:
            flat.index_fill_(0, torch.tensor(banned, device=scores.device), -torch.inf)
        for position, only in forced:
            scores[position] = -torch.inf
            for token in only:
                scores[position, token] = 0

    def _forced(self, written: int, limit: int) -> list[int]:
        generation = self.generation
        if written == limit - 1 and generation.forced_last:
            return generation.forced_last
        return [generation.forced_first] if written == 0 and generation.forced_first is not None else []

    def _banned(self, history: list[int], written: int) -> list[int]:
        generation, end = self.generation, len(history)
        banned = [
            words[-1]
            for words in generation.banned
            if len(words) <= end and history[end - len(words) + 1 :] == words[:-1]
        ]
        if not written:
            banned += generation.banned_first
        if written < self.settings.min_new_tokens:
            banned += generation.eos
        size = self.settings.no_repeat_ngram_size
        if size == 1:
            banned += history
        elif 1 < size <= end:
            tail = history[1 - size :]
            banned += [
                history[i]
                for i in range(size - 1, end)
                if history[i - 1] == tail[-1] and history[i - size + 1 : i] == tail
            ]
        return banned
