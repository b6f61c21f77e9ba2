"""From a request's settings to what chooses its tokens: logits processors, in order, and a rule."""

from collections.abc import Iterator
from typing import Any

from specdec.decoding import logits_processors as lp
from specdec.decoding.rules.base import Rule
from specdec.decoding.rules.greedy import Relaxed, Strict
from specdec.decoding.rules.sampling import RejectionSampling
from specdec.decoding.settings import Settings
from specdec.errors import SpecDecError
from specdec.models.io.checkpoint import GenerationConfig


class Policy:
    """Requests whose policies have the same `key` are processed and verified together."""

    def __init__(self, settings: Settings, generation: GenerationConfig, vocab_size: int) -> None:
        self.generation, self.vocab_size = generation, vocab_size
        self.eos, self.samples, self.num_beams = frozenset(generation.eos), settings.do_sample, settings.num_beams
        own = settings.logits_processors or ()
        if any(isinstance(part, dict) for part in (settings.rule, *own)):
            raise SpecDecError("Only the command line builds a `_target_`. Pass the rule or processor itself.")
        bans, shaping = list(_bans(settings, generation, vocab_size)), list(_shaping(settings, generation, vocab_size))
        self.processors: list[lp.LogitsProcessor] = [*bans, *map(_adapted, own), *shaping]
        self.rule: Rule = _rule(settings) if settings.rule is None else settings.rule
        self.built_in = settings.rule is None and not own
        self.plainly_greedy = not (self.processors or self.samples)  # a drafter's choice is then just its best logit
        self.greedy = self.plainly_greedy and self.built_in and self.num_beams == 1  # by the strict or relaxed rule
        self.key = repr((bans, shaping, _rule(settings), settings.num_beams, [*map(id, (settings.rule, *own))]))


def counts_prefix(limit: str, settings: Settings, generation: GenerationConfig) -> bool:
    """Whether a target prefix counts towards a limit, as it does towards a checkpoint's `max_length`."""
    return limit in settings.inherited and limit not in generation.limits_after_prefix


def check_ids(name: str, ids: Any, vocab_size: int) -> tuple[int, ...]:
    if isinstance(ids, str):
        raise SpecDecError(f"{name} holds text, and an engine has no tokenizer. Pass token ids.")
    for token in ids:
        if not 0 <= token < vocab_size:
            raise SpecDecError(f"{name} holds the token id {token}, and this model's are 0 to {vocab_size - 1}.")
    return tuple(map(int, ids))


def _rule(settings: Settings) -> Rule:
    if settings.do_sample:
        return RejectionSampling(settings.lenience)
    return Strict() if settings.beta == 1 else Relaxed(settings.beta, settings.tau)


def _bans(settings: Settings, generation: GenerationConfig, vocab_size: int) -> Iterator[lp.LogitsProcessor]:
    if settings.repetition_penalty != 1:
        yield lp.RepetitionPenalty(settings.repetition_penalty)
    if settings.no_repeat_ngram_size:
        yield lp.NoRepeatNGram(settings.no_repeat_ngram_size)
    banned = {tuple(words) for words in generation.banned if words[-1] < vocab_size}
    banned |= {check_ids("bad_words", words, vocab_size) for words in settings.bad_words or ()}
    banned |= {(token,) for token in check_ids("suppress_tokens", settings.suppress_tokens or (), vocab_size)}
    if sum(len(words) == 1 for words in banned) == vocab_size:
        raise SpecDecError("suppress_tokens and bad_words ban every token. Leave one that can be written.")
    for size in sorted(set(map(len, banned))):
        yield lp.BadWords(tuple(sorted(words for words in banned if len(words) == size)))
    if settings.min_new_tokens and generation.eos:
        after_prefix = not counts_prefix("min_new_tokens", settings, generation)
        yield lp.MinLength(min(settings.min_new_tokens, 2**62), tuple(generation.eos), after_prefix)
    if first := tuple(token for token in generation.banned_first if token < vocab_size):
        yield lp.SuppressAtBegin(first, generation.forced_first is not None)
    if generation.forced_first is not None:
        yield lp.ForceFirst((generation.forced_first,))
    if generation.forced_last:
        yield lp.ForceLast(tuple(generation.forced_last))


def _shaping(settings: Settings, generation: GenerationConfig, vocab_size: int) -> Iterator[lp.LogitsProcessor]:
    if settings.temperature != 1:
        yield lp.Temperature(settings.temperature)
    if 0 < settings.top_k < vocab_size:
        yield lp.TopK(settings.top_k)
    if settings.top_p < 1:
        yield lp.TopP(settings.top_p)
    if generation.renormalise and settings.num_beams > 1:
        yield lp.Renormalise()


def _adapted(processor: Any) -> lp.LogitsProcessor:
    theirs = any(kind.__module__.startswith("transformers.") for kind in type(processor).__mro__)
    return lp.FromTransformers(processor) if theirs else processor
