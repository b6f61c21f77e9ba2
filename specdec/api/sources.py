"""From what a user passes as sources to token ids that the verifier can read."""

import logging
import operator
from collections.abc import Iterable, Sequence
from typing import Any

from specdec.data.tokenizers import Tokenizer
from specdec.data.tokenizers.huggingface import AutomaticTokenizer
from specdec.decoding.settings import Settings
from specdec.errors import SpecDecError
from specdec.models.architecture import Architecture
from specdec.models.io.checkpoint import GenerationConfig

log = logging.getLogger(__name__)

Source = str | Sequence[int]


class SourceReader:
    def __init__(self, tokenizer: Tokenizer | None, architecture: Architecture, generation: GenerationConfig) -> None:
        self.tokenizer, self.architecture, self.generation = tokenizer, architecture, generation
        self._warned_of_language = False

    def encode(self, sources: Iterable[Source], settings: Settings, names: Sequence[str] = ()) -> list[list[int]]:
        """The token ids of all `sources`, checked before any is decoded. Messages call them by their `names`."""
        if isinstance(sources, str | bytes) or not isinstance(sources, Iterable):
            raise SpecDecError("generate takes a list of sources. For a single one, write generate([source]).")
        sources = list(sources)
        names = names or [f"Source {number}" for number in range(1, len(sources) + 1)]
        named = list(zip(sources, names, strict=True))
        texts = [settings.prefix + _text(source, name) for source, name in named if isinstance(source, str)]
        marks_source = settings.source_language or (settings.target_language and not self.generation.language_field)
        if marks_source and len(texts) < len(sources):
            raise SpecDecError("Token ids are used as they are. Put the language's code in them, or pass text.")
        tokenised = iter(self._tokenise(texts, settings))
        encoded = [self._ids(next(tokenised) if isinstance(source, str) else source, name) for source, name in named]

        limit = self.architecture.max_positions
        long = [index for index, ids in enumerate(encoded) if len(ids) > limit]
        if long and not settings.truncate:
            raise SpecDecError(
                f"{names[long[0]]} has {len(encoded[long[0]]):,} tokens, and this model reads at most {limit:,}. "
                "Shorten it, or have it cut with truncate=True (decoding.truncate=true on the command line)."
            )
        if long:
            log.warning("Cut %d of %d sources to the model's %d tokens.", len(long), len(sources), limit)
        for index in long:
            encoded[index] = self._cut(encoded[index], settings)
        return encoded

    def _tokenise(self, texts: list[str], settings: Settings) -> list[list[int]]:
        tokenizer, generation = self.tokenizer, settings.shape(self.generation)
        if texts and tokenizer is None:
            raise SpecDecError("This model's folder has no tokenizer. Add its files, or pass lists of token ids.")
        encoded = tokenizer.encode(texts) if tokenizer else []
        if not (isinstance(tokenizer, AutomaticTokenizer) and generation.languages):
            if settings.source_language is not None:
                raise SpecDecError("This model has no language codes. Leave source_language out.")
            return encoded
        encoded = [tokenizer.with_languages(ids, settings.source_language, settings.target_language) for ids in encoded]
        codes = set(generation.languages.values())
        told = [getattr(generation, generation.language_field)] if generation.language_field else []
        if not (self._warned_of_language or codes.issuperset(told or [ids[0] for ids in encoded])):
            self._warned_of_language = True
            log.warning("This model writes several languages, and will choose one itself. Set target_language.")
        return encoded

    def _ids(self, source: Any, name: str) -> list[int]:
        try:
            ids = list(map(operator.index, None if isinstance(source, bytes) else source))  # type: ignore[arg-type]
        except TypeError:
            raise SpecDecError(f"{name} is neither a string nor a list of token ids: {source!r:.60}") from None
        vocab = self.architecture.vocab_size
        if not ids:
            raise SpecDecError(f"{name} has no tokens. Give it at least one, such as EOS.")
        if min(ids) < 0 or max(ids) >= vocab:
            stray = next(token for token in ids if not 0 <= token < vocab)
            raise SpecDecError(f"{name} holds the token id {stray}, and this model's are 0 to {vocab - 1}. Remove it.")
        return ids

    def _cut(self, ids: list[int], settings: Settings) -> list[int]:
        limit = self.architecture.max_positions
        if self.architecture.prompted:  # a prompt keeps its end, and leaves room for the output
            return ids[min(settings.max_new_tokens or limit, limit // 2) - limit :]
        ends = [place for place in (-1, -2) if ids[place] in self.generation.eos]
        closing = ids[ends[0] :] if ends else []  # EOS, and in mBART a language code after it
        return ids[: limit - len(closing)] + closing


def _text(text: str, name: str) -> str:
    try:
        text.encode()
    except UnicodeEncodeError as error:
        raise SpecDecError(f"{name} holds a lone surrogate, which is not text. Decode it as UTF-8.") from error
    return text
