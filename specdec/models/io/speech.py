"""What a Whisper checkpoint says about decoding it: its task tokens, languages and timestamps."""

from dataclasses import dataclass, field, replace
from typing import Any

from specdec.checks import Whole
from specdec.errors import unknown
from specdec.models.io.checkpoint import GenerationConfig, Tokens
from specdec.models.speech import SpeechArchitecture

TASKS = ("transcribe", "translate")
_MULTILINGUAL_VOCABULARY = 51_865  # the `.en` models have one token fewer


@dataclass(frozen=True, kw_only=True)
class SpeechGenerationConfig(GenerationConfig):
    """Every Whisper vocabulary ends alike: EOS, start, languages, translate, transcribe, an unused token, previous
    text, no speech, no timestamps, and the timestamps. The number of languages varies, and with it their ids.
    """

    no_timestamps: Whole
    spoken: dict[str, int] = field(default_factory=dict)  # each language's token. A `.en` model is told none
    banned_first_word: Tokens = field(default_factory=list)  # `banned_first`, counted from after the task tokens
    latest_start: Whole | None = None  # of a window's first timestamp
    language: str | None = None  # that it was fine-tuned for
    task: str = "transcribe"

    @property
    def first_timestamp(self) -> int:
        return self.no_timestamps + 1

    @property
    def no_speech(self) -> int:
        return self.no_timestamps - 1

    @property
    def previous_text(self) -> int:
        return self.no_timestamps - 2

    def task_token(self, task: str) -> int:
        return self.no_timestamps - 4 - TASKS.index(task)

    def language_code(self, language: str) -> str:
        """From a code or an English name, in any case."""
        codes, code = self.spoken or ("en",), language.lower().strip("<|>")
        code = code if code in codes else _codes_by_name().get(code, code)
        if code not in codes:
            raise unknown("language", language, sorted(codes))
        return code


def with_speech(
    general: GenerationConfig, options: dict[str, Any], architecture: SpeechArchitecture
) -> SpeechGenerationConfig:
    """`general` and the rest of `options`."""
    no_timestamps = options.get("no_timestamps_token_id", architecture.vocab_size - architecture.audio_positions - 2)
    spoken = {name.strip("<|>"): token for name, token in options.get("lang_to_id", {}).items()}
    if not options.get("is_multilingual", bool(spoken) or architecture.vocab_size >= _MULTILINGUAL_VOCABULARY):
        spoken = {}
    elif not spoken:  # checkpoints from before `transformers` listed them
        codes = dict.fromkeys(_codes_by_name().values())
        spoken = dict(zip(codes, range(general.start + 1, no_timestamps - 5), strict=False))
    # The older way to name a language and a task. In config.json it is a leftover that says English in any model.
    forced = [token for _, token in options.get("forced_decoder_ids", ()) if "model_type" not in options]
    language = next((code for code, token in spoken.items() if token in forced), None)
    return SpeechGenerationConfig(
        **vars(replace(general, banned_first=[])),
        no_timestamps=no_timestamps,
        spoken=spoken,
        banned_first_word=general.banned_first,
        latest_start=options.get("max_initial_timestamp_index"),
        language=options.get("language", language) if spoken else None,
        task=options.get("task", "translate" if no_timestamps - 5 in forced else "transcribe"),
    )


def _codes_by_name() -> dict[str, str]:
    """In the order of their tokens."""
    from transformers.models.whisper.tokenization_whisper import TO_LANGUAGE_CODE  # takes seconds

    return TO_LANGUAGE_CODE
