"""`task=generate`: one line of output for each line of input, in constant memory."""

import sys
from collections.abc import Iterator
from contextlib import nullcontext
from io import BufferedIOBase
from pathlib import Path
from typing import cast

from specdec.api.decoder import Decoder
from specdec.api.pairing import split_drafter
from specdec.config import Config
from specdec.console import progress
from specdec.data.formats.lines import arriving_lines, one_line, open_binary, read_lines
from specdec.data.prepared import chunks
from specdec.data.resumable import ResumableOutput
from specdec.decoding.settings import Settings
from specdec.errors import SpecDecError
from specdec.evaluation.trace import print_trace
from specdec.models.io.locating import model_files
from specdec.storage.cache import digest
from specdec.storage.files import ensure_writable
from specdec.tasks import inputs

_BATCHES_A_WINDOW = 16  # sorted by length together; also the most work that an interruption can lose


def run(config: Config) -> None:
    Settings.resolve(config.decoding)
    source, target = (Path(name).expanduser() if name else None for name in (config.input, config.output))
    file = source if source is not None and source.is_file() else None  # unlike a pipe, it can be read twice
    if file and target and target.exists() and target.samefile(file):
        raise SpecDecError(f"input and output are both {target}. Choose another output, or the sources would be lost.")
    if target is not None and target.is_dir():
        raise SpecDecError(f"output is the folder {target}. Name a file.")
    direct = target is None or (target.exists() and not target.is_file())  # a device or a pipe is never replaced
    if target is not None and not direct:
        ensure_writable(target.parent)

    with open_binary(source) if source else nullcontext(cast(BufferedIOBase, sys.stdin.buffer)) as stream:
        decoder = inputs.load_decoder(config)
        lines = _Lines(decoder, decoder.engine.settings(config.decoding), str(source or "Standard input"), config.trace)
        total = lines.check(file) if file else None
        if target is None or direct:
            with target.open("wb") if target else nullcontext(sys.stdout.buffer) as output:
                for text in lines.answers(stream, 0, total, quiet=output.isatty()):
                    output.write(text.encode())
                    output.flush()
        else:
            with ResumableOutput(target, _job(config, file) if file else None) as partial:
                for text in lines.answers(stream, partial.lines, total, quiet=stream.isatty()):
                    partial.append(text)


def _job(config: Config, file: Path) -> dict[str, object]:
    """Everything that the output depends on."""
    model, copies = split_drafter(inputs.drafter(config))
    verifier, drafter = (name and digest(model_files(name)) for name in (inputs.verifier_path(config), model))
    relaxed = (config.decoding["beta"] or 1) > 1 or config.decoding["do_sample"]
    ignored = ("batch_size",) if relaxed else ("batch_size", "block_size")
    job = {f"decoding.{name}": value for name, value in config.decoding.items() if name not in ignored}
    job |= {"input": digest(file), "verifier.path": verifier, "precision": config.precision}
    return job | {"drafter": [drafter, copies, config.drafter.function, config.drafter_precision] if relaxed else None}


class _Lines:
    def __init__(self, decoder: Decoder, settings: Settings, name: str, trace: bool) -> None:
        self.decoder, self.settings, self.name, self.trace = decoder, settings, name, trace
        self.window = _BATCHES_A_WINDOW * (settings.batch_size or 32)

    def check(self, file: Path) -> int:
        """Find any line that would be refused, before the long work starts. Returns the number of lines."""
        count = 0
        for window in chunks(enumerate(read_lines(file)), self.window):
            count += len(window)
            if not self.settings.truncate:
                self._encode(window)
        return count

    def answers(self, stream: BufferedIOBase, skip: int, total: int | None, quiet: bool) -> Iterator[str]:
        """Yield whole lines of output, in order, for the lines after the first `skip`."""
        engine, first = self.decoder.engine, 0
        with progress("Lines", total, skip, hidden=quiet or self.trace) as advance:
            for arrived in arriving_lines(stream, self.name):
                for window in chunks(((n, line) for n, line in enumerate(arrived, first) if n >= skip), self.window):
                    sources = self._encode(window)
                    rows = engine.rows(list(sources.values()), self.settings, list(sources))
                    for batch in engine.rounds(rows, self.settings):
                        advance(sum(row.finish_reason is not None for row in batch))
                    advance(len(window) - len(rows))
                    if self.trace and (tokenizer := self.decoder.tokenizer):
                        for line, row in zip((line for n, line in window if n in sources), rows, strict=True):
                            print_trace(line, row, tokenizer, engine.generation.eos)
                    texts = {n: self.decoder.result(row).text for n, row in zip(sources, rows, strict=True)}
                    yield "".join(f"{one_line(texts.get(n, ''))}\n" for n, _ in window)
                first += len(arrived)

    def _encode(self, window: list[tuple[int, str]]) -> dict[int, list[int]]:
        """The ids of each line that is not blank, by its index."""
        texts = {index: line for index, line in window if line.strip()}
        names = [f"{self.name}, line {index + 1}," for index in texts]
        return dict(zip(texts, self.decoder.encode(texts.values(), self.settings, names), strict=True))
