"""`task=generate`: one line of output for each line of input, in constant memory."""

import json
import logging
import os
import stat
import sys
from collections import Counter
from collections.abc import Iterable, Iterator
from contextlib import nullcontext, suppress
from io import BufferedIOBase
from itertools import repeat
from pathlib import Path
from typing import IO, Any, NamedTuple, cast

from specdec.api.decoder import Decoder
from specdec.api.pairing import split_drafter
from specdec.api.requests import check_prefixes
from specdec.api.results import Generation
from specdec.config import Config
from specdec.console import progress
from specdec.data.formats.lines import arriving_lines, one_line, open_binary, read_lines
from specdec.data.prepared import chunks
from specdec.data.resumable import ResumableOutput, partial_path
from specdec.decoding.request import Request
from specdec.decoding.settings import Settings
from specdec.errors import SpecDecError
from specdec.evaluation.trace import print_trace
from specdec.models.io.locating import model_files
from specdec.storage.cache import digest
from specdec.storage.files import ensure_writable
from specdec.tasks import inputs

log = logging.getLogger(__name__)

_BATCHES_A_WINDOW = 16  # sorted by length together; also the most work that an interruption can lose
_BLANK = Generation("", [], "eos", 0, 0, 0, 0.0, [])
_RECORDED = ("text", "score", "logprobs", "token_ids", "finish_reason", "truncated")


def run(config: Config) -> None:
    Settings.resolve(config.decoding)
    source, output, targets = (
        Path(n).expanduser() if n else None for n in (config.input, config.output, config.targets)
    )
    file = source if source is not None and source.is_file() else None  # unlike a pipe, it can be read twice
    if output is not None and output.is_dir():
        raise SpecDecError(f"output is the folder {output}. Name a file.")
    if targets is not None and not targets.is_file():
        raise SpecDecError(f"targets is {targets}, which is not a file. Name one with a target on each line.")
    _protect([source or sys.stdin, targets], [output, partial_path(output)] if output else [sys.stdout])
    direct = output is None or (output.exists() and not output.is_file())  # a device or a pipe is never replaced
    if output is not None and not direct:
        ensure_writable(output.parent)

    with open_binary(source) if source else nullcontext(cast(BufferedIOBase, sys.stdin.buffer)) as stream:
        lines = _Lines(inputs.load_decoder(config, with_drafter=not targets), config, targets)
        total = lines.check(file) if file else None
        if output is None or direct:
            with output.open("wb") if output else nullcontext(sys.stdout.buffer) as sink:
                for text in lines.answers(stream, 0, total, quiet=sink.isatty()):
                    sink.write(text.encode())
                    sink.flush()
        else:
            with ResumableOutput(output, _job(config, file, targets) if file else None) as partial:
                for text in lines.answers(stream, partial.lines, total, quiet=stream.isatty()):
                    partial.append(text)
    counts = (f"{lines.counts[name]:,}" for name in ("lines", "sources", "outputs"))
    log.info("Lines written: %s. Sources cut to fit the model: %s. Outputs cut at their length limit: %s.", *counts)


def _protect(read: Iterable[Path | IO[Any] | None], written: Iterable[Path | IO[Any]]) -> None:
    """Refuse to write to a file that is being read, under whatever name, link or redirection."""

    def identities(files: Iterable[Path | IO[Any] | None]) -> Iterator[tuple[int, int]]:
        for file in filter(None, files):
            with suppress(OSError, ValueError):
                status = file.stat() if isinstance(file, Path) else os.fstat(file.fileno())
                if stat.S_ISREG(status.st_mode):
                    yield status.st_dev, status.st_ino

    if set(identities(read)) & set(identities(written)):
        raise SpecDecError("One file is both the input and the output. Choose another output, or it would be lost.")


def _job(config: Config, file: Path, targets: Path | None) -> dict[str, object]:
    """Everything that the output depends on."""
    model, copies = split_drafter(inputs.drafter(config))
    verifier, drafter = (name and digest(model_files(name)) for name in (inputs.verifier_path(config), model))
    relaxed = (config.decoding["beta"] or 1) > 1 or config.decoding["do_sample"] or config.decoding["rule"]
    ignored = ("batch_size",) if relaxed else ("batch_size", "block_size")
    job = {f"decoding.{name}": value for name, value in config.decoding.items() if name not in ignored}
    job |= {"input": digest(file), "verifier.path": verifier, "precision": config.precision}
    job |= {"targets": targets and digest(targets), "data.encoding": config.data.encoding}
    return job | {"drafter": [drafter, copies, config.drafter.function, config.drafter_precision] if relaxed else None}


class _Line(NamedTuple):
    number: int  # from 0
    source: str
    target: str | None  # to score


class _Lines:
    def __init__(self, decoder: Decoder, config: Config, targets: Path | None) -> None:
        self.decoder, self.maker, self.targets = decoder, decoder.maker, targets
        self.name, self.trace, self.encoding = config.input or "Standard input", config.trace, config.data.encoding
        given = inputs.decoding(config.decoding)
        # An experiment's other settings shape its outputs, and have no bearing on the scores of ready ones.
        self.settings = self.maker.scoring_settings(given, log.warning) if targets else decoder.settings(given)
        self.records = bool(targets) or self.settings.return_scores or self.settings.num_return_sequences > 1
        self.window = _BATCHES_A_WINDOW * (self.settings.batch_size or 32)
        self.counts = Counter[str]()

    def check(self, file: Path) -> int:
        """Find any line that would be refused, before the long work starts. Returns the number of lines."""
        count = 0
        for window in self._windows(chunks(read_lines(file, self.encoding), self.window), 0):
            count += len(window)
            if self.targets or not self.settings.truncate:
                self._requests(window)
        return count

    def answers(self, stream: BufferedIOBase, skip: int, total: int | None, quiet: bool) -> Iterator[str]:
        """Yield whole lines of output, in order, for the lines after the first `skip`."""
        engine, each = self.decoder.engine, self.settings.num_return_sequences if self.settings.do_sample else 1
        title = "Lines" if each == 1 else "Samples"
        with progress(title, total and total * each, skip * each, hidden=quiet or self.trace) as advance:
            for window in self._windows(arriving_lines(stream, self.name, self.encoding), skip):
                made = self._requests(window)
                engine.run([request for requests in made.values() for request in requests], advance)
                advance(each * (len(window) - len(made)))
                for line, requests in made.items() if self.trace and self.decoder.tokenizer else ():
                    for request in requests:
                        print_trace(line.source, request, self.decoder.tokenizer, engine.generation.eos)
                yield "".join(self._written(self.decoder.result(*made[n]) if n in made else _BLANK) for n in window)

    def _windows(self, arrivals: Iterable[list[str]], skip: int) -> Iterator[list[_Line]]:
        targets, count = read_lines(self.targets, self.encoding) if self.targets else repeat(None), 0
        for arrived in arrivals:
            lines = [_Line(n, *pair) for n, pair in enumerate(zip(arrived, targets, strict=False), count)]
            if len(lines) < len(arrived):
                raise SpecDecError(f"{self.targets} has fewer lines than {self.name}. Give a target for each source.")
            count += len(lines)
            yield from chunks((line for line in lines if line.number >= skip), self.window)
        if self.targets and next(targets, None) is not None:
            raise SpecDecError(f"{self.targets} has more lines than {self.name}. Give a target for each source.")
        check_prefixes(self.settings, count)

    def _requests(self, window: list[_Line]) -> dict[_Line, list[Request]]:
        """For each line that is not blank."""
        lines = [line for line in window if line.source.strip() or (line.target or "").strip()]
        names = [f"{self.name}, line {line.number + 1}," for line in lines]
        sources = self.maker.sources.encode([line.source for line in lines], self.settings, names)
        if self.targets is None:
            made = self.maker.requests(sources, self.settings, [line.number for line in lines])
        else:
            names = [f"{self.targets}, line {line.number + 1}," for line in lines]
            targets = [line.target or "" for line in lines]
            made = [[request] for request in self.maker.scoring_requests(sources, targets, self.settings, names)]
        return dict(zip(lines, made, strict=True))

    def _written(self, result: Generation) -> str:
        cut = any(one.finish_reason == "length" for one in result.hypotheses) and not self.targets
        self.counts.update(lines=1, sources=result.truncated, outputs=cut)
        if not self.records:
            return one_line(result.text) + "\n"
        record = {name: getattr(result, name) for name in _RECORDED}
        if self.settings.num_return_sequences > 1:
            record["hypotheses"] = [{name: getattr(one, name) for name in _RECORDED} for one in result.hypotheses]
        # JSON leaves these line separators as they are, and some readers would split a record at them.
        escapes = {code: f"\\u{code:04x}" for code in (0x85, 0x2028, 0x2029)}
        return json.dumps(record, ensure_ascii=False).translate(escapes) + "\n"
