"""The Spec-Drafter: it reads the accepted prefix and k masks, and predicts all k tokens at once."""

from typing import NamedTuple

import torch
from torch import Tensor, nn

from specdec.models.architecture import Architecture
from specdec.models.devices import upload
from specdec.models.kv_cache import KVCache
from specdec.models.transformer import EncoderDecoder


class Layout(NamedTuple):
    """Where each of (rows, tokens) stands when training packs several prefixes, each with its masks, in a row."""

    segments: Tensor  # which example; padding has a number of its own
    positions: Tensor  # within the example
    offsets: Tensor  # from the example's first mask


class SpecDrafter(EncoderDecoder):
    def __init__(self, architecture: Architecture) -> None:
        super().__init__(architecture)
        assert architecture.block_size is not None
        self.block_size, self.mask = architecture.block_size, architecture.mask_token
        width = architecture.width
        self.copy_query = nn.Linear(width, width, bias=False) if architecture.copy_source else None
        self.block_positions = nn.Embedding(2 * self.block_size, width) if architecture.block_positions else None

    def initialise(self) -> None:
        super().initialise()
        if self.block_positions is not None:  # a little weaker than a token's embedding
            nn.init.normal_(self.block_positions.weight, std=0.5 if self.architecture.scale_embedding else 0.01)

    def decode(
        self, tokens: Tensor, layout: list[int] | Tensor | Layout, source: Tensor | None, cross_kv_cache: KVCache | None
    ) -> Tensor:
        """(rows, tokens) of prefix and masks -> (rows, tokens, width). A mask predicts its own position.

        Attention runs both ways, so nothing here can be cached between rounds. With one example a row, `layout`
        is just their lengths. `source` is read only under `copy_source`.
        """
        table = self.decoder_input.positions
        if isinstance(layout, Layout):
            lengths, segments = None, layout.segments
            where = None if table is None else table(layout.positions)
            if self.architecture.shifted:
                tokens = tokens.roll(1, 1).masked_fill_(layout.positions == 0, self.mask)
        else:
            lengths, segments, where = layout, None, self.decoder_input.locate(tokens)
            if self.architecture.shifted:
                tokens = nn.functional.pad(tokens, (1, -1), value=self.mask)

        embedded = self.embed(tokens)
        if self.copy_query is not None:
            assert source is not None and where is not None and cross_kv_cache is not None
            copied = self._copy(self.copy_query(where), source, cross_kv_cache.lengths[: len(tokens)])
            embedded = torch.where((tokens == self.mask)[..., None], copied, embedded)
        every_layer = self.architecture.positions_every_layer
        x = self.decoder_input(embedded, None if every_layer else where)
        if self.block_positions is not None:
            x = x + torch.embedding(self.block_positions.weight, self._slots(layout, tokens))
        return self.decoder(x, lengths, cross_kv_cache, each_layer=where if every_layer else None, segments=segments)

    def _slots(self, layout: list[int] | Tensor | Layout, tokens: Tensor) -> Tensor:
        """(rows, tokens): the masks have the last k rows of `block_positions`, and the prefix's end the first k."""
        if isinstance(layout, Layout):
            offsets = layout.offsets
        else:
            first_masks = upload(layout, tokens.device)[:, None] - self.block_size
            offsets = torch.arange(tokens.shape[1], device=tokens.device) - first_masks
        return (offsets + self.block_size).clamp_(0, 2 * self.block_size - 1)

    def _copy(self, queries: Tensor, source: Tensor, lengths: list[int]) -> Tensor:
        """A weighted mean of the source's raw embeddings for each query: one head, scores not scaled."""
        values = self.embed(source)
        where = self.encoder_input.locate(source)
        assert where is not None
        scores = queries @ (values + where).mT  # (rows, tokens, source)
        columns = torch.arange(source.shape[1], device=source.device)
        padding = columns >= upload(lengths, source.device).view(-1, 1, 1)
        return scores.masked_fill(padding, -torch.inf).softmax(-1) @ values
