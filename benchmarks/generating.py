"""A model with `transformers`' `generate` as a system. OpenVINO's environment imports it, so it needs only torch."""

from collections.abc import Callable, Sequence
from typing import Any

import torch

System = Callable[[Sequence[list[int]]], list[list[int]]]


def with_transformers(model: Any, batch_size: int, **settings: Any) -> System:
    eos = model.config.eos_token_id

    def decode(sources: Sequence[list[int]]) -> list[list[int]]:
        order = sorted(range(len(sources)), key=lambda index: len(sources[index]))
        outputs: dict[int, list[int]] = {}
        for first in range(0, len(order), batch_size):
            batch = order[first : first + batch_size]
            rows = [torch.tensor(sources[index], device=model.device) for index in batch]
            ids = torch.nn.utils.rnn.pad_sequence(rows, batch_first=True, padding_value=model.config.pad_token_id)
            mask = torch.nn.utils.rnn.pad_sequence([torch.ones_like(row) for row in rows], batch_first=True)
            written = model.generate(ids, attention_mask=mask, **{"num_beams": 1} | settings)[:, 1:].tolist()
            for index, row in zip(batch, written, strict=True):
                outputs[index] = row[: row.index(eos) + 1] if eos in row else row
        return [outputs[index] for index in range(len(sources))]

    return decode
