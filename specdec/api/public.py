"""The names in `specdec` that need PyTorch."""

from specdec.api.accelerate import accelerate
from specdec.api.decoder import Decoder, load
from specdec.api.results import Generation
from specdec.decoding.drafters.base import Draft, Drafter
from specdec.decoding.logits_processors import History, LogitsProcessor
from specdec.decoding.rules.base import Block, Rule

__all__ = [
    "Block",
    "Decoder",
    "Draft",
    "Drafter",
    "Generation",
    "History",
    "LogitsProcessor",
    "Rule",
    "accelerate",
    "load",
]
