"""`transformers` and CTranslate2 as systems from token ids to token ids, the form in which specdec is timed."""

from collections.abc import Callable, Sequence
from pathlib import Path
from typing import Any

import torch
import transformers

from specdec.api.decoder import Decoder
from specdec.decoding.request import until_eos
from specdec.evaluation import systems
from specdec.models.io.locating import locate
from specdec.storage.cache import cached

System = Callable[[Sequence[list[int]]], list[list[int]]]


class _Ours(systems.System):
    def __call__(self, sources: Sequence[list[int]]) -> list[Any]:
        return [request.tokens for request in super().__call__(sources)]


def ours(decoder: Decoder, **settings: Any) -> System:
    return _Ours(decoder.engine, decoder.engine.settings(settings))


def transformers_model(name: str, device: torch.device) -> Any:
    transformers.logging.set_verbosity_error()
    transformers.logging.disable_progress_bar()
    return transformers.AutoModelForSeq2SeqLM.from_pretrained(locate(name), dtype=torch.float32).to(device).eval()


def with_transformers(model: Any, batch_size: int, **settings: Any) -> System:
    def decode(sources: Sequence[list[int]]) -> list[list[int]]:
        order = sorted(range(len(sources)), key=lambda index: len(sources[index]))
        outputs: dict[int, list[int]] = {}
        for first in range(0, len(order), batch_size):
            batch = order[first : first + batch_size]
            rows = [torch.tensor(sources[index], device=model.device) for index in batch]
            ids = torch.nn.utils.rnn.pad_sequence(rows, batch_first=True, padding_value=model.config.pad_token_id)
            mask = torch.nn.utils.rnn.pad_sequence([torch.ones_like(row) for row in rows], batch_first=True)
            written = model.generate(ids, attention_mask=mask, **{"num_beams": 1} | settings)[:, 1:].tolist()
            outputs |= {
                index: until_eos(row, [model.config.eos_token_id]) for index, row in zip(batch, written, strict=True)
            }
        return [outputs[index] for index in range(len(sources))]

    return decode


def ctranslate2_folder(name: str) -> Path:
    import ctranslate2

    def convert(folder: Path) -> None:
        ctranslate2.converters.TransformersConverter(str(locate(name))).convert(str(folder), force=True)

    return cached("benchmarks", ["ctranslate2", ctranslate2.__version__, name], convert)


def ctranslate2_types(device: torch.device) -> set[str]:
    """The precisions that it has on this device. It refuses any other."""
    import ctranslate2

    return set(ctranslate2.get_supported_compute_types(device.type))


def ctranslate2_model(name: str, device: torch.device, compute_type: str) -> Any:
    import ctranslate2

    folder, threads = str(ctranslate2_folder(name)), torch.get_num_threads()
    return ctranslate2.Translator(folder, device.type, compute_type=compute_type, intra_threads=threads)


def with_ctranslate2(translator: Any, like: Decoder, **given: Any) -> System:
    """It reads no generation config, so it is told the limits and bans that `like` would apply."""
    assert like.tokenizer is not None
    settings, first = like.engine.settings(given), like.engine.generation.forced_first
    ids = like.tokenizer.vocabulary()
    pieces = {index: piece for piece, index in ids.items()}

    def decode(sources: Sequence[list[int]]) -> list[list[int]]:
        results = translator.translate_batch(
            [[pieces[token] for token in source] for source in sources],
            target_prefix=None if first is None else [[pieces[first]]] * len(sources),
            beam_size=settings.num_beams,
            max_batch_size=settings.batch_size,
            max_input_length=0,
            max_decoding_length=settings.max_new_tokens,
            min_decoding_length=settings.min_new_tokens,
            no_repeat_ngram_size=settings.no_repeat_ngram_size,
            length_penalty=settings.length_penalty,
            return_end_token=True,
        )
        return [[ids[piece] for piece in result.hypotheses[0]] for result in results]

    return decode
