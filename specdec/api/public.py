"""The names in `specdec` that need PyTorch."""

from specdec.api.decoder import Decoder, load
from specdec.api.results import Generation
from specdec.decoding.drafters.base import Draft, Drafter
from specdec.decoding.logits_processors import LogitsProcessor
from specdec.decoding.rules.base import Rule

__all__ = ["Decoder", "Draft", "Drafter", "Generation", "LogitsProcessor", "Rule", "load"]
