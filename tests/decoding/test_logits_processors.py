"""At each position of a ragged batch of blocks, the processors do what those of `transformers` do to that alone."""

import random

import pytest
import torch
import transformers as hf

from specdec.decoding.groups import group_by_policy
from specdec.decoding.verification import process
from tests import tiny
from tests.tiny import EOS, VOCAB


def theirs(settings, generation, request):
    start = 1 + request.num_forced
    processors = [hf.RepetitionPenaltyLogitsProcessor(settings["repetition_penalty"])]
    if size := settings["no_repeat_ngram_size"]:
        processors.append(hf.NoRepeatNGramLogitsProcessor(size))
    processors.append(hf.NoBadWordsLogitsProcessor(settings["bad_words"] + generation["banned"], EOS))
    processors.append(hf.MinNewTokensLengthLogitsProcessor(start, settings["min_new_tokens"], EOS))
    shifted = start == 1 and generation["forced_first"] is not None
    processors.append(hf.SuppressTokensAtBeginLogitsProcessor(generation["banned_first"], start + shifted))
    if generation["forced_first"] is not None:
        processors.append(hf.ForcedBOSTokenLogitsProcessor(generation["forced_first"]))
    if generation["forced_last"]:
        processors.append(hf.ForcedEOSTokenLogitsProcessor(request.limit + 1, EOS))
    return hf.LogitsProcessorList([*processors, *settings["logits_processors"]])


@pytest.mark.parametrize("seed", range(30))
def test_every_position_has_its_own_history(seed):
    pick = random.Random(seed)

    def some(most, least=0):
        return [pick.randrange(3, 7) for _ in range(pick.randint(least, most))]

    generation = {"forced_first": pick.choice([None, 4]), "forced_last": pick.choice([[], [EOS]])}
    generation |= {"banned": [some(3, 1)], "banned_first": some(2, 1)}
    settings = {"no_repeat_ngram_size": pick.randrange(5), "repetition_penalty": pick.choice([1.0, 1.5])}
    settings |= {"min_new_tokens": pick.randrange(5), "max_new_tokens": 7, "bad_words": [some(3, 1), some(3, 2)]}
    settings |= {"logits_processors": [hf.SequenceBiasLogitsProcessor([[some(2, 1), 2.0]])]}
    engine = tiny.engine(**generation)
    requests = engine.requests([[EOS]] * 3, engine.settings(settings | {"target_prefix": [None, some(3), some(3)]}))
    for request in requests:
        request.tokens += some(3)
    [group] = group_by_policy(requests)
    drafted, sizes = torch.tensor([some(3, 3) for _ in requests]), [3, pick.randrange(4), pick.randrange(4)]
    logits = torch.randn(3, 4, VOCAB, generator=torch.manual_seed(seed))

    with tiny.on_device(seed % 2):
        within, after = (
            process(group.policy, part.clone(), group.context(sizes, part.device), drafted)
            for part in (logits, logits[:, -1:])
        )
    torch.testing.assert_close(after, within[:, -1:])
    for row, request in enumerate(requests):
        for place in range(4):
            ids = torch.tensor([[EOS, *request.tokens, *drafted[row, : min(place, sizes[row])].tolist()]])
            expected = theirs(settings, generation, request)(ids, logits[row, place, None].clone())
            torch.testing.assert_close(within[row, place], expected[0])
