"""`task=distill`: have the verifier translate the training sources, as targets for its drafter."""

import logging
from collections.abc import Iterator
from itertools import chain
from pathlib import Path

from specdec.config import Config
from specdec.console import progress
from specdec.data.prepared import FORMAT_VERSION, Pair, Prepared, chunks, write_prepared
from specdec.data.recombination import recombine
from specdec.data.tokenizers import SentencePiece
from specdec.decoding.settings import Settings
from specdec.errors import SpecDecError
from specdec.models.loading import model_files
from specdec.storage import cached, replacing
from specdec.tasks import inputs
from specdec.tasks.prepare import training_pairs, vocabulary

log = logging.getLogger(__name__)

_CHUNK = 8192  # sources sorted and decoded together


def run(config: Config) -> None:
    """Distil, and leave a copy of the result as text for people to read."""
    inputs.verifier_path(config)
    tokenizer = vocabulary(config)
    pairs = distilled_pairs(config, tokenizer)
    for side, suffix in ((pairs.source, config.data.source), (pairs.target, config.data.target)):
        file = Path(config.output_dir).expanduser() / f"distilled.{suffix}"
        with replacing(file) as temporary, temporary.open("w", encoding="utf-8", newline="\n") as text:
            text.writelines(tokenizer.decode(side[index]) + "\n" for index in range(len(side)))
        print(file)


def distilled_pairs(config: Config, tokenizer: SentencePiece) -> Prepared:
    """The distilled corpus, from the cache or made now."""
    options = config.distill
    given = {"num_beams": options.num_beams, "batch_size": options.batch_size, "truncate": True}
    Settings.resolve(given)
    if options.recombined < 0:
        raise SpecDecError(f"distill.recombined must be at least 0, not {options.recombined}.")
    real = training_pairs(config, tokenizer).source
    extra = round(options.recombined * len(real))

    def translations() -> Iterator[Pair]:
        decoder = inputs.load_decoder(config, with_drafter=False)
        settings = decoder.engine.settings(given)
        sources = chain((real[index] for index in range(len(real))), recombine(real, extra, seed=0))
        with progress("Distilling", len(real) + extra) as advance:
            for chunk in chunks(sources, _CHUNK):
                rows = decoder.engine.generate(decoder.encode(chunk, settings), settings, margin=10)
                # An output that never ended is a loop. Passed on as an empty side, it is dropped and counted.
                yield from ((row.source, row.tokens if row.finish_reason == "eos" else []) for row in rows)
                advance(len(rows))

    verifier = model_files(inputs.verifier_path(config))
    ingredients = [
        FORMAT_VERSION,
        verifier,
        config.precision,
        real.files,
        config.data.max_length,
        options.num_beams,
        extra,
    ]
    pairs = Prepared(
        cached("distilled", ingredients, lambda to: write_prepared(to, translations(), config.data.max_length))
    )
    log.info(
        "%s distilled pairs; dropped %s empty, endless or too long",
        f"{len(pairs):,}",
        f"{sum(pairs.dropped.values()):,}",
    )
    return pairs
