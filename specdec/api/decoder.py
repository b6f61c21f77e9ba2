"""The public interface: `load`, and the `Decoder` that it returns. Text in, text out."""

import logging
from collections.abc import Iterable, Iterator, Sequence
from dataclasses import dataclass
from pathlib import Path
from typing import Any

import torch

from specdec.api.pairing import DrafterName, read_drafter
from specdec.api.pretrained import read_verifier
from specdec.api.sources import Source, SourceReader
from specdec.data.tokenizers import Tokenizer
from specdec.data.tokenizers.fairseq import SubwordTokenizer
from specdec.decoding.engine import Engine
from specdec.decoding.request import FinishReason, Request
from specdec.decoding.settings import Settings
from specdec.errors import SpecDecError
from specdec.models.backends.selection import choose_kernels, choose_precision, for_inference
from specdec.models.devices import find_device

log = logging.getLogger(__name__)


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
        self.kernels = kernels  # "native", "packed", "graphs" or "plain"
        self._sources = SourceReader(tokenizer, engine.verifier.architecture, engine.generation)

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

    def _stream(self, rows: list[Request], settings: Settings, tokenizer: Tokenizer) -> Iterator[str]:
        sent = 0
        for [row] in self.engine.rounds(rows, settings):
            text = tokenizer.decode(row.tokens) if row.finish_reason else tokenizer.settled(row.tokens)
            if len(text) > sent:
                yield text[sent:]
                sent = len(text)

    def encode(self, sources: Iterable[Source], settings: Settings, names: Sequence[str] = ()) -> list[list[int]]:
        return self._sources.encode(sources, settings, names)

    def result(self, row: Request) -> Generation:
        assert row.finish_reason is not None
        text = self.tokenizer.decode(row.tokens) if self.tokenizer else ""
        return Generation(text, row.tokens, row.finish_reason, row.rounds, row.drafted, row.accepted)


def load(
    verifier: str | Path,
    drafter: DrafterName = None,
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
        Or a function `(source, output, size)` that guesses the next token ids.
    precision: "exact" is the checkpoint's own weights with float32 arithmetic. "int8", "float16" and
        "bfloat16" are faster, and may change the output.
    drafter_precision: the same choices, or "auto" for the fastest. Strict output never depends on it.
    """
    place = find_device(device)
    kernels = choose_kernels(place)
    precision = choose_precision(precision, kernels, place)
    drafter_precision = choose_precision(drafter_precision, kernels, place, for_drafter=True)
    network, model = read_verifier(verifier)
    if isinstance(model.tokenizer, SubwordTokenizer) and model.tokenizer.segmented:
        log.warning(
            "%s has no BPE codes with it, so it takes text that is already tokenised and segmented (Gut@@ ach), "
            "and writes tokenised text.",
            verifier,
        )
    guesser = read_drafter(drafter, model, lambda small: for_inference(small, place, drafter_precision, kernels))
    engine = Engine(for_inference(network, place, precision, kernels), model.checkpoint.generation, guesser)
    engine.calibrate()
    return Decoder(engine, model.tokenizer, kernels)
