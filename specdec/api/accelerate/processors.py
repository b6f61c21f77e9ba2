"""The logits processors of `transformers`, for blocks whose positions have histories of different lengths."""

from collections.abc import Callable, Iterable, Iterator
from dataclasses import dataclass
from typing import Any

import torch
from torch import Tensor

from specdec.api.accelerate.support import UnsupportedError
from specdec.decoding import logits_processors as lp

# These keep no state and treat all rows alike, so they can be shown any position in any order.
_STATELESS = {
    *("MinLengthLogitsProcessor", "MinNewTokensLengthLogitsProcessor", "ExponentialDecayLengthPenalty"),
    *("NoRepeatNGramLogitsProcessor", "NoBadWordsLogitsProcessor", "SequenceBiasLogitsProcessor"),
    *("SuppressTokensLogitsProcessor", "SuppressTokensAtBeginLogitsProcessor", "WhisperTimeStampLogitsProcessor"),
    *("ForcedBOSTokenLogitsProcessor", "ForcedEOSTokenLogitsProcessor", "RepetitionPenaltyLogitsProcessor"),
    *("TemperatureLogitsWarper", "TopKLogitsWarper", "TopPLogitsWarper", "TopHLogitsWarper", "MinPLogitsWarper"),
    *("TypicalLogitsWarper", "EpsilonLogitsWarper", "EtaLogitsWarper"),
    *("InfNanRemoveLogitsProcessor", "LogitNormalization"),
}


@dataclass(frozen=True)
class Prompts:
    """The batch of ids that the decoder starts from, as `transformers` has it."""

    width: int
    padding: Tensor  # (rows,): how many ids at the left of each are masked
    pad: int | None  # that id, if any row has it


def adapted(processors: Iterable[Any], prompts: Prompts, vocab_size: int) -> Iterator[lp.LogitsProcessor]:
    """In the same order. Those that are slow to call for each position give way to ours of the same meaning."""
    for processor in processors:
        kind = type(processor).__name__
        if kind not in _STATELESS or not type(processor).__module__.startswith("transformers."):
            raise UnsupportedError(f"logits_processor with a {kind}")
        if kind == "RepetitionPenaltyLogitsProcessor" and _ignores_padding(processor, prompts):
            yield lp.RepetitionPenalty(processor.penalty)
        elif kind == "NoRepeatNGramLogitsProcessor" and prompts.pad is None:
            yield lp.NoRepeatNGram(processor.ngram_size)
        elif kind == "TopPLogitsWarper" and (processor.min_tokens_to_keep, processor.filter_value) == (1, -torch.inf):
            yield lp.TopP(processor.top_p)
        elif kind == "SuppressTokensLogitsProcessor":
            if tokens := [token for token in processor.suppress_tokens.tolist() if 0 <= token < vocab_size]:
                yield lp.BadWords(tuple((token,) for token in tokens))
        elif kind == "SuppressTokensAtBeginLogitsProcessor":
            yield _ByLength(processor, prompts, only=processor.begin_index)
        else:
            yield _ByLength(processor, prompts)


def _ignores_padding(penalty: Any, prompts: Prompts) -> bool:
    ignored = penalty.prompt_ignore_length
    if not isinstance(ignored, Tensor):
        return not ignored and prompts.pad is None
    if ignored.tolist() != prompts.padding.tolist():
        raise UnsupportedError("logits_processor with a prompt_ignore_length for each row")
    return True


@dataclass(frozen=True, eq=False)
class _ByLength:
    """Calls `processor` once for the positions of each length, or `only` for one, with the ids that it expects."""

    processor: Callable[[Tensor, Tensor], Tensor]
    prompts: Prompts
    only: int | None = None

    def __call__(self, logits: Tensor, history: lp.History) -> Tensor:
        lengths = self.prompts.width + history.written - history.forced
        for length in set(lengths.tolist()):
            if self.only in (None, length):
                rows = (lengths == length).nonzero()[:, 0]
                ids = history.tokens[rows, -length:]
                if self.prompts.pad is not None:
                    ids = torch.nn.functional.pad(ids, (length - ids.shape[1], 0), value=lp.PADDING)
                    ids = ids.masked_fill(ids == lp.PADDING, self.prompts.pad)
                logits[rows] = self.processor(ids, logits[rows])
        return logits
