"""What a decoder returns for a source."""

from collections.abc import Iterable, Iterator, Sequence
from dataclasses import dataclass, field, replace

from specdec.data.tokenizers import Tokenizer
from specdec.decoding.request import FinishReason, Request


@dataclass(frozen=True)
class Generation:
    text: str
    token_ids: list[int]  # any target prefix and the new tokens, ending with EOS if one was written
    finish_reason: FinishReason
    rounds: int  # verifier passes
    drafted: int  # tokens put before the verifier
    accepted: int  # those that it kept
    score: float | None = None  # the sum of `logprobs`; under beam search, the score that hypotheses are ranked by
    logprobs: list[float] | None = None  # the verifier's for each token, before bans and penalties
    truncated: bool = False  # the source was cut to fit the model
    hypotheses: list["Generation"] = field(default_factory=list, repr=False, compare=False)  # best first, from this one


def result(requests: Sequence[Request], tokenizer: Tokenizer | None) -> Generation:
    """From the finished requests of one source: there is one for each sample."""
    return best_first(hypotheses(requests, tokenizer))


def best_first(found: Iterable[Generation]) -> Generation:
    ranked = sorted(found, key=lambda one: -(one.score or 0))
    return replace(ranked[0], hypotheses=ranked)


def hypotheses(requests: Sequence[Request], tokenizer: Tokenizer | None) -> list[Generation]:
    """Samples in the order of their requests, or a beam search's hypotheses from the best."""
    return [one for request in requests for one in _hypotheses(request, tokenizer)]


def _hypotheses(request: Request, tokenizer: Tokenizer | None) -> Iterator[Generation]:
    cut = request.truncated

    def generation(tokens: list[int], ending: FinishReason | None, score: float, logprobs: list[float]) -> Generation:
        assert ending is not None
        text = tokenizer.decode(tokens) if tokenizer else ""
        plain = Generation(text, tokens, ending, request.rounds, request.drafted, request.accepted, truncated=cut)
        return plain if request.logprobs is None else replace(plain, score=score, logprobs=logprobs)

    logprobs, settings, forced = request.logprobs or [], request.settings, request.num_forced
    if request.beams is None or not request.beams.finished:  # the second for a blank source
        for _ in range(1 if settings.do_sample else settings.num_return_sequences):
            yield generation(request.tokens, request.finish_reason, sum(logprobs, 0.0), logprobs)
        return
    for score, own, scored in request.beams.finished[: settings.num_return_sequences]:
        tokens = request.tokens[:forced] + own
        yield generation(tokens, request.ending(own[-1], len(tokens)), score, logprobs[:forced] + scored)
