"""The public interface, on a tiny pair and on t5-small."""

import itertools
import subprocess
import sys
from concurrent.futures import ThreadPoolExecutor

import pytest
import torch
import transformers

import specdec
from specdec.models.io.locating import locate
from tests import commands, tiny

TEXTS = ["the dog sees a bird", "a red boat follows the old cook near a horse", "a child"]


@pytest.fixture(scope="module")
def decoder():
    return specdec.load(commands.pair() / "verifier", commands.pair() / "drafter")


def ids(decoder, sources=TEXTS, **settings):
    return [result.token_ids for result in decoder.generate(sources, **commands.SETTINGS | settings)]


def test_results_come_in_input_order_with_their_counts(decoder):
    results = decoder.generate(TEXTS, block_size=3, **commands.SETTINGS)
    assert [result.token_ids for result in results] == [ids(decoder, [text])[0] for text in TEXTS]
    for result in results:
        assert result.finish_reason == ("eos" if result.token_ids[-1] == tiny.EOS else "length")
        assert result.accepted <= result.drafted <= 3 * result.rounds
    assert decoder.generate([]) == []


def test_token_ids_are_used_as_they_are_and_take_no_prefix(decoder):
    assert ids(decoder, decoder.tokenizer.encode(TEXTS), prefix="a dog ") == ids(decoder)
    assert ids(decoder, ["bird"], prefix="the dog sees a ") == ids(decoder)[:1]


@pytest.mark.parametrize(
    ("sources", "settings", "message"),
    [
        ("a dog", {}, "a list of sources"),
        ([None], {}, "Source 1 is neither"),
        (["a", []], {}, "Source 2 has no tokens"),
        ([[5, 9999]], {}, "token id 9999"),
        (["\ud800"], {}, "surrogate"),
        (["a", "dog " * 100], {}, "Source 2 has .* tokens, and this model reads at most 64"),
        (TEXTS, {"blok_size": 3}, "Did you mean 'block_size'"),
        (TEXTS, {"beta": 0}, "beta must be"),
        (TEXTS, {"beta": 0.5}, "beta must be"),
        (TEXTS, {"block_size": -1}, "block_size must be"),
        (TEXTS, {"beta": 2, "do_sample": True}, "relaxes greedy"),
        (TEXTS, {"beta": 2, "num_beams": 2}, "relaxes greedy"),
        (TEXTS, {"temperature": 0.5}, "do_sample"),
        (TEXTS, {"top_k": 5}, "do_sample"),
        (TEXTS, {"do_sample": True, "top_p": 0}, "top_p must be"),
    ],
)
def test_bad_input_is_refused_by_name(decoder, sources, settings, message):
    with pytest.raises(specdec.SpecDecError, match=message):
        decoder.generate(sources, **settings)


def test_truncation_keeps_eos_and_says_so(decoder, caplog):
    [cut] = decoder.encode(["dog " * 100], decoder.engine.settings({"truncate": True}))
    assert (len(cut), cut[-1]) == (64, tiny.EOS)
    assert "Cut 1 of 1" in caplog.text


def test_beam_search_says_once_that_it_runs_without_the_drafter(caplog):
    decoder = specdec.load(commands.pair() / "verifier", "copy")
    assert ids(decoder, num_beams=2) == ids(decoder, num_beams=2)
    assert caplog.text.count("without the drafter") == 1


@pytest.mark.parametrize("settings", [{}, {"block_size": 0}, {"num_beams": 2}, {"do_sample": True, "seed": 3}])
def test_a_stream_joins_to_what_generate_returns(decoder, settings):
    for text in TEXTS:
        pieces = list(decoder.stream(text, **commands.SETTINGS | settings))
        assert "".join(pieces) == decoder.generate([text], **commands.SETTINGS | settings)[0].text
        assert len(pieces) > 1 or "num_beams" in settings


def test_a_stream_never_yields_half_a_character():
    decoder = specdec.load("distilbert/distilgpt2")
    text = " 橋は月曜日 🌉 isn't open , café ."
    [tokens] = decoder.tokenizer.encode([text])

    def spell(logits, history):
        return torch.nn.functional.one_hot(torch.tensor(tokens)[history.written], logits.shape[1]).float()

    pieces = list(decoder.stream("a", logits_processors=[spell], max_new_tokens=len(tokens)))
    assert "".join(pieces) == decoder.tokenizer.decode(tokens)
    assert 5 < len(pieces) < len(tokens) and "\ufffd" not in "".join(pieces)


def test_threads_and_open_streams_share_one_decoder(decoder):
    expected = ids(decoder)
    stream = decoder.stream(TEXTS[0], **commands.SETTINGS)
    first = next(stream)
    with ThreadPoolExecutor(4) as pool:
        outputs = list(pool.map(lambda n: ids(decoder, batch_size=1 + n % 3), range(16)))
    assert outputs == [expected] * 16
    assert first + "".join(stream) == decoder.tokenizer.decode(expected[0])


@pytest.mark.parametrize("failure", [KeyboardInterrupt, MemoryError])
@pytest.mark.parametrize("role", ["verifier", "drafter"])
def test_a_decoder_works_after_an_interruption_inside_a_call(decoder, failure, role, monkeypatch):
    expected, calls = ids(decoder), itertools.count()
    network = decoder.engine.verifier if role == "verifier" else decoder.engine.drafter.network
    logits = network.logits

    def interrupted(hidden):
        if next(calls) == 2:
            raise failure
        return logits(hidden)

    monkeypatch.setattr(network, "logits", interrupted)
    with pytest.raises(failure):
        ids(decoder, block_size=2)
    assert ids(decoder) == ids(decoder, block_size=2) == expected


def test_copying_can_be_added_to_a_drafter(decoder):
    combined = specdec.load(commands.pair() / "verifier", f"{commands.pair() / 'drafter'}+copy")
    assert type(combined.engine.drafter).__name__ == "CombinedDrafter"
    assert ids(combined, block_size=4) == ids(decoder)


def test_loading_pulls_in_no_framework():
    program = f"import specdec, sys; specdec.load({str(commands.pair() / 'verifier')!r}, 'copy'); print(*sys.modules)"
    modules = subprocess.run([sys.executable, "-c", program], capture_output=True, text=True, check=True).stdout
    assert not {"lightning", "hydra", "wandb"} & set(modules.split())


@pytest.mark.parametrize(
    ("name", "drafter"), [("google-t5/t5-small", "copy"), ("google/flan-t5-small", "google-t5/t5-small")]
)
def test_real_weights_write_what_transformers_does(name, drafter):
    decoder = specdec.load(name, drafter, device="cpu")
    model = transformers.AutoModelForSeq2SeqLM.from_pretrained(locate(name))
    texts = [f"translate English to German: {text}" for text in ("The bridge reopens on Monday.", "It is raining.")]
    for settings in ({"max_new_tokens": 20}, {"max_new_tokens": 20, "num_beams": 3}):
        expected = [tiny.huggingface_ids(model, source, **settings) for source in decoder.tokenizer.encode(texts)]
        assert ids(decoder, texts, **settings) == expected
