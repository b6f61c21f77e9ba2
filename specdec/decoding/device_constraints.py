"""The bans and penalties of `constraints.py` in tensor operations, for blocks that the host has not read."""

import torch
from torch import Tensor

from specdec.decoding.logits_processors import Constraints
from specdec.decoding.request import UNREAD, Draft, Request
from specdec.models.devices import upload, upload_rows


def constrain(constraints: Constraints, scores: Tensor, rows: list[Request], draft: Draft, within: bool) -> None:
    """Change (rows, positions, vocab) in place: at each position `within` the blocks, or at the one after them."""
    settings, generation, device = constraints.settings, constraints.generation, scores.device
    _, positions, vocab = scores.shape
    pairs = list(zip(rows, draft.blocks, strict=True))
    history = upload_rows([[*row.lead, *row.tokens, *block] for row, block in pairs], device)
    columns = torch.arange(history.shape[1], device=device)
    counts = [[len(row.lead), len(row.tokens), len(block), row.limit] for row, block in pairs]
    lead, before, size, limit = upload(counts, device).split(1, dim=1)
    if draft.unread is not None:
        unread = draft.unread.gather(1, (columns - lead - before).clamp(0, draft.unread.shape[1] - 1))
        history = torch.where(history == UNREAD, unread, history)
    written = before + (torch.minimum(torch.arange(positions, device=device), size) if within else size)
    ends = (lead + written)[..., None]  # (rows, positions, 1): how much of the history each position follows
    history = history[:, None].expand(-1, positions, -1)

    def last(count: int) -> Tensor:
        """(rows, positions, count) of the tokens just before each position, or -1 where there are none."""
        places = ends - count + torch.arange(count, device=device)
        return history.gather(2, places.clamp(min=0)).masked_fill(places < 0, -1)

    def ban(tokens: Tensor, where: Tensor) -> None:
        added = torch.where(where & (tokens < vocab), -torch.inf, 0.0).expand(len(rows), positions, -1)
        scores.scatter_add_(2, tokens.clamp(max=vocab - 1).expand_as(added), added)

    if (penalty := settings.repetition_penalty) != 1:
        seen = torch.where(columns < ends, history, history[..., :1])
        values = scores.gather(2, seen)
        scores.scatter_(2, seen, torch.where(values < 0, values * penalty, values / penalty))
    if 0 < (n := settings.no_repeat_ngram_size) <= len(columns):
        ngrams = history.unfold(2, n, 1)  # (rows, positions, starts, n)
        ban(ngrams[..., -1], (ngrams[..., :-1] == last(n - 1)[:, :, None]).all(-1) & (columns[n - 1 :] < ends))
    for length in {len(words) for words in generation.banned}:
        banned = upload([words for words in generation.banned if len(words) == length], device)
        ban(banned[:, -1], (banned[:, :-1] == last(length - 1)[:, :, None]).all(-1) & (length <= ends))
    for tokens, where in ((generation.banned_first, written == 0), (generation.eos, written < settings.min_new_tokens)):
        if tokens:
            ban(upload(tokens, device), where[..., None])
    first = [] if generation.forced_first is None else [generation.forced_first]
    for tokens, where in ((first, written == 0), (generation.forced_last, written == limit - 1)):
        if tokens:
            only = scores.new_full((vocab,), -torch.inf).index_fill_(0, upload(tokens, device), 0)
            scores.copy_(torch.where(where[..., None], only, scores))
