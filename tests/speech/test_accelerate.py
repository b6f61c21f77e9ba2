"""`specdec.accelerate` under Whisper's own `generate`, and under the speech pipeline."""

from unittest import mock

import pytest
import torch
import transformers

import specdec
from tests.speech import whispers

SOUNDS = [whispers.sound(seconds, seed) for seed, seconds in enumerate((1, 0.6, 0.9))]


@pytest.fixture(scope="module")
def models(whisper_folder):
    return whispers.model(), specdec.accelerate(whispers.model(), whisper_folder, block_size=3)


@pytest.fixture
def decoded(models, caplog):
    """The requests that the engine has run. Nothing may have gone to the original."""
    engine, requests = models[1].generate.mirror.engine(), []
    with mock.patch.object(engine, "run", lambda own, run=engine.run: requests.extend(own) or run(own)):
        yield requests
    assert requests and not [record for record in caplog.get_records("call") if record.name.startswith("specdec.api")]


@pytest.mark.parametrize(
    "arguments",
    [
        {},
        {"language": "de", "task": "translate", "return_timestamps": True},
        {"language": ["en", "fr", "de"], "num_beams": 3, "max_new_tokens": 9},
        {"prompt_ids": torch.tensor([264, 70, 71]), "max_new_tokens": 9, "no_repeat_ngram_size": 2},
        {"return_dict_in_generate": True, "logprob_threshold": -9.0, "temperature": (0.0, 0.5), "max_new_tokens": 9},
    ],
    ids=lambda arguments: ",".join(arguments),
)
def test_a_batch_equals_transformers(models, decoded, arguments):
    features = whispers.features(models[0], SOUNDS)
    theirs, ours = (model.generate(features, **arguments) for model in models)
    assert type(ours) is type(theirs)
    assert torch.equal(
        *(result if isinstance(result, torch.Tensor) else result["sequences"] for result in (ours, theirs))
    )
    assert "num_beams" in arguments or sum(request.accepted for request in decoded) > 0


@pytest.mark.parametrize(
    ("seconds", "arguments"),
    [
        (0.8, {}),
        (2.5, {"return_timestamps": True, "generate_kwargs": {"num_beams": 1, "condition_on_prev_tokens": True}}),
        (2.5, {"chunk_length_s": 1, "batch_size": 2, "ignore_warning": True}),
    ],
    ids=["short", "long", "chunked"],
)
def test_the_speech_pipeline_writes_the_same(models, decoded, whisper_folder, seconds, arguments):
    tokenizer = transformers.AutoTokenizer.from_pretrained(whisper_folder, pad_token="<|endoftext|>")
    parts = {"tokenizer": tokenizer, "feature_extractor": transformers.WhisperFeatureExtractor(chunk_length=1)}
    arguments = arguments | {"generate_kwargs": arguments.get("generate_kwargs", {}) | {"max_new_tokens": 12}}
    theirs, ours = (
        transformers.pipeline("automatic-speech-recognition", model, device="cpu", **parts)(
            whispers.sound(seconds), **arguments
        )
        for model in models
    )
    assert ours == theirs and ours["text"]


def test_the_test_for_silence_goes_to_the_original(models, caplog):
    arguments = {"no_speech_threshold": 0.9, "logprob_threshold": -9.0, "temperature": 0.0, "max_new_tokens": 5}
    assert torch.equal(*(model.generate(whispers.features(model, SOUNDS), **arguments) for model in models))
    assert "the original generate runs: no_speech_threshold" in caplog.text
