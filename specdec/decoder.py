"""The public interface: `load`, and the `Decoder` that it returns. Text in, text out."""

import logging
import operator
from collections.abc import Iterable, Iterator, Sequence
from dataclasses import dataclass
from pathlib import Path
from typing import Any

import torch

from specdec.data.fairseq_tokenizers import SubwordTokenizer
from specdec.data.huggingface_tokenizers import AutomaticTokenizer
from specdec.data.tokenizers import Tokenizer
from specdec.decoding.drafters.base import Drafter
from specdec.decoding.drafters.combined import CombinedDrafter
from specdec.decoding.drafters.copy import CopyDrafter
from specdec.decoding.drafters.states import HeadsDrafter, StateDrafter
from specdec.decoding.engine import Engine, drafter_for
from specdec.decoding.row import FinishReason, Row
from specdec.decoding.settings import Settings
from specdec.errors import SpecDecError
from specdec.models.devices import find_device
from specdec.models.loading import locate
from specdec.models.state_drafter import StateStepper
from specdec.models.state_folder import holds_state_drafter, read_state_drafter
from specdec.models.transformer import Transformer
from specdec.models.tuning import choose_kernels, choose_precision, tune
from specdec.pretrained import read_model, vocabulary_mismatch

log = logging.getLogger(__name__)

Source = str | Sequence[int]


@dataclass(frozen=True)
class Generation:
    text: str
    token_ids: list[int]  # the new tokens, ending with EOS if one was written
    finish_reason: FinishReason
    rounds: int  # verifier passes
    drafted: int  # tokens put before the verifier
    accepted: int  # those that it kept


class Decoder:
    """A verifier with its tokenizer and drafter. One decoder can be called from several threads."""

    def __init__(self, engine: Engine, tokenizer: Tokenizer | None, kernels: str) -> None:
        self.engine, self.tokenizer = engine, tokenizer
        self.kernels = kernels  # "native", "packed" or "plain"
        self._warned_of_language = False

    def generate(self, sources: Iterable[Source], **settings: Any) -> list[Generation]:
        """One `Generation` for each source, in order. A source is a string, or token ids that are used as they are."""
        resolved = self.engine.settings(settings)
        return [self.result(row) for row in self.engine.generate(self.encode(sources, resolved), resolved)]

    def stream(self, source: Source, **settings: Any) -> Iterator[str]:
        """Yield text as each round ends. The pieces join to the text that `generate` returns."""
        resolved = self.engine.settings(settings)
        if self.tokenizer is None:
            raise SpecDecError("This model has no tokenizer, so it has no text to stream. Use generate.")
        return self._stream(self.engine.rows(self.encode([source], resolved), resolved), resolved, self.tokenizer)

    def _stream(self, rows: list[Row], settings: Settings, tokenizer: Tokenizer) -> Iterator[str]:
        sent = 0
        for [row] in self.engine.rounds(rows, settings):
            text = tokenizer.decode(row.tokens) if row.finish_reason else tokenizer.settled(row.tokens)
            if len(text) > sent:
                yield text[sent:]
                sent = len(text)

    def encode(self, sources: Iterable[Source], settings: Settings, names: Sequence[str] = ()) -> list[list[int]]:
        """The token ids of all `sources`, checked before any is decoded. Messages call them by their `names`."""
        if isinstance(sources, str | bytes) or not isinstance(sources, Iterable):
            raise SpecDecError("generate takes a list of sources. For a single one, write generate([source]).")
        sources = list(sources)
        names = names or [f"Source {number}" for number in range(1, len(sources) + 1)]
        texts = [
            settings.prefix + _text(text, name)
            for text, name in zip(sources, names, strict=True)
            if isinstance(text, str)
        ]
        if texts and self.tokenizer is None:
            raise SpecDecError("This model's folder has no tokenizer. Add its files, or pass lists of token ids.")
        marks_source = settings.source_language or (
            settings.target_language and not self.engine.generation.language_field
        )
        if marks_source and len(texts) < len(sources):
            raise SpecDecError("Token ids are used as they are. Put the language's code in them, or pass text.")
        tokenised = iter(self._tokenise(texts, settings))
        encoded = [next(tokenised) if isinstance(source, str) else source for source in sources]
        encoded_ids = [self._ids(source, name) for source, name in zip(encoded, names, strict=True)]

        limit = self.engine.verifier.architecture.max_positions
        long = [index for index, ids in enumerate(encoded_ids) if len(ids) > limit]
        if long and not settings.truncate:
            raise SpecDecError(
                f"{names[long[0]]} has {len(encoded_ids[long[0]]):,} tokens, and this model reads at most {limit:,}. "
                "Shorten it, or have it cut with truncate=True (decoding.truncate=true on the command line)."
            )
        if long:
            log.warning("Cut %d of %d sources to the model's %d tokens.", len(long), len(sources), limit)
        for index in long:
            ids = encoded_ids[index]
            if self.engine.verifier.architecture.prompted:  # a prompt keeps its end, and leaves room for the output
                encoded_ids[index] = ids[min(settings.max_new_tokens or limit, limit // 2) - limit :]
                continue
            ends = [place for place in (-1, -2) if ids[place] in self.engine.generation.eos]
            closing = ids[ends[0] :] if ends else []  # EOS, and in mBART a language code after it
            encoded_ids[index] = ids[: limit - len(closing)] + closing
        return encoded_ids

    def _tokenise(self, texts: list[str], settings: Settings) -> list[list[int]]:
        tokenizer, generation = self.tokenizer, settings.shape(self.engine.generation)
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
        vocab = self.engine.verifier.architecture.vocab_size
        if not ids:
            raise SpecDecError(f"{name} has no tokens. Give it at least one, such as EOS.")
        if min(ids) < 0 or max(ids) >= vocab:
            stray = next(token for token in ids if not 0 <= token < vocab)
            raise SpecDecError(f"{name} holds the token id {stray}, and this model's are 0 to {vocab - 1}. Remove it.")
        return ids

    def result(self, row: Row) -> Generation:
        assert row.finish_reason is not None
        text = self.tokenizer.decode(row.tokens) if self.tokenizer else ""
        return Generation(text, row.tokens, row.finish_reason, row.rounds, row.drafted, row.accepted)


def _text(text: str, name: str) -> str:
    try:
        text.encode()
    except UnicodeEncodeError as error:
        raise SpecDecError(f"{name} holds a lone surrogate, which is not text. Decode it as UTF-8.") from error
    return text


def load(
    verifier: str | Path,
    drafter: str | Path | None = None,
    *,
    device: str | torch.device = "auto",
    precision: str = "exact",
    drafter_precision: str = "auto",
) -> Decoder:
    """Load a verifier, and a drafter to speed it up.

    verifier: a Hugging Face name or folder, a folder that specdec wrote, or a fairseq `.pt` file with its
        dictionary beside it.
    drafter: `None` for plain decoding, "copy" to draft from the source, a model with the same vocabulary, or a
        drafter that `experiment=adapt` trained for this verifier. "+copy" after a model adds copying to it.
    precision: "exact" is the checkpoint's own weights with float32 arithmetic. "int8", "float16" and
        "bfloat16" are faster, and may change the output.
    drafter_precision: the same choices, or "auto" for the fastest. Strict output never depends on it.
    """
    place = find_device(device)
    kernels = choose_kernels(place)
    precision = choose_precision(precision, kernels, place)
    drafter_precision = choose_precision(drafter_precision, kernels, place, for_drafter=True)
    path = locate(verifier)
    if holds_state_drafter(path):
        raise SpecDecError(f"{verifier} is a drafter. Pass it as the drafter, beside its verifier.")
    model, copies = split_drafter(drafter)
    drafter_path = None if model is None else locate(model)

    checkpoint, tokenizer = read_model(path)
    if not isinstance(checkpoint.network, Transformer):
        raise SpecDecError(f"{verifier} is a Spec-Drafter. Pass it as the drafter, beside its verifier.")
    if isinstance(tokenizer, SubwordTokenizer) and tokenizer.segmented:
        log.warning(
            "%s has no BPE codes with it, so it takes text that is already tokenised and segmented (Gut@@ ach), "
            "and writes tokenised text.",
            verifier,
        )
    guesser: Drafter | None = None
    if drafter_path is not None and holds_state_drafter(drafter_path):
        reader = tune(read_state_drafter(drafter_path, checkpoint.network), place, drafter_precision, kernels)
        guesser = StateDrafter(reader, checkpoint.network) if isinstance(reader, StateStepper) else HeadsDrafter(reader)
    elif drafter_path is not None:
        small = read_model(drafter_path, needs_dictionary=False)
        if mismatch := vocabulary_mismatch(small, (checkpoint, tokenizer)):
            raise SpecDecError(
                f"The drafter {drafter} has another vocabulary than the verifier {verifier}: {mismatch}. "
                'Use a drafter that was made for this vocabulary, or "copy".'
            )
        if small[0].network.architecture.prompted != checkpoint.network.architecture.prompted:
            raise SpecDecError(f'Only one of {verifier} and {drafter} has an encoder. Use two of a kind, or "copy".')
        guesser = drafter_for(tune(small[0].network, place, drafter_precision, kernels))
    if copies:
        guesser = CopyDrafter() if guesser is None else CombinedDrafter(guesser)
    engine = Engine(tune(checkpoint.network, place, precision, kernels), checkpoint.generation, guesser)
    engine.calibrate()
    return Decoder(engine, tokenizer, kernels)


def split_drafter(drafter: str | Path | None) -> tuple[str | Path | None, bool]:
    """The model that `drafter` names, if any, and whether it asks for copying."""
    if drafter == "copy":
        return None, True
    if isinstance(drafter, str) and drafter.endswith("+copy") and not Path(drafter).expanduser().exists():
        return drafter.removesuffix("+copy"), True
    return drafter, False
