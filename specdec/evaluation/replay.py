"""Real rounds with no verifier: a drafter's blocks are held against outputs and states that the verifier has left."""

from collections.abc import Sequence

import torch

from specdec.data.states import Example
from specdec.decoding.drafters.base import Drafter
from specdec.decoding.policy import Policy
from specdec.decoding.request import Request, States
from specdec.decoding.settings import Settings
from specdec.models.io.checkpoint import GenerationConfig

_BATCH = 64


@torch.inference_mode()
def replayed_tokens_per_round(drafter: Drafter, examples: Sequence[Example], size: int, vocab_size: int) -> float:
    """What strict decoding in blocks of `size` would get, but for any bans."""
    settings = Settings.resolve({})
    policy, rounds = Policy(settings, GenerationConfig(start=0, eos=[]), vocab_size), 0
    for first in range(0, len(examples), _BATCH):
        outputs = {}
        for encoded, states, (start, *output) in examples[first : first + _BATCH]:
            request = Request([start] * max(len(encoded), 1), [start], settings, policy, [], 0, len(output))
            request.states, outputs[request] = States(encoded, list(states)), output
        while running := [request for request in outputs if len(request.tokens) < request.limit]:
            blocks = drafter.draft(running, [request.room(size) for request in running]).blocks
            for request, block in zip(running, blocks, strict=True):
                coming = outputs[request][len(request.tokens) :]
                kept = next((place for place, token in enumerate(block) if token != coming[place]), len(block))
                request.tokens += coming[: kept + 1]
            rounds += len(running)
    drafter.clear()
    return sum(len(example.states) for example in examples) / rounds
