"""An output file that grows under another name, and goes on after an interruption."""

import logging
from contextlib import ExitStack
from pathlib import Path
from typing import Any, Self

from filelock import FileLock, Timeout

from specdec.errors import SpecDecError
from specdec.storage.files import writing
from specdec.storage.records import differences, read_record, write_record

log = logging.getLogger(__name__)

FORMAT_VERSION = 1


def partial_path(path: Path) -> Path:
    return path.resolve().with_name(f"{path.resolve().name}.partial")


class ResumableOutput:
    """Lines go to `<path>.partial`, which becomes `path` when the block ends well.

    `job` names everything that the lines depend on. Without one (the input is a pipe) nothing can be resumed.
    """

    def __init__(self, path: Path, job: dict[str, Any] | None) -> None:
        self.path, self.job = path.resolve(), job
        self.partial = partial_path(path)
        self.record = self.path.with_name(f"{self.path.name}.partial.json")
        self.lock = self.path.with_name(f"{self.path.name}.partial.lock")
        self._held = ExitStack()
        self.lines = 0  # written by earlier runs

    def __enter__(self) -> Self:
        with writing(self.partial), ExitStack() as held:
            try:
                held.enter_context(FileLock(self.lock).acquire(blocking=False))
            except Timeout:
                raise SpecDecError(
                    f"Another run is writing {self.path}. Wait for it, or choose another output."
                ) from None
            held.callback(self.lock.unlink, missing_ok=True)
            if self.partial.exists() and self.partial.stat().st_size:
                self._resume()
            else:
                write_record(self.record, {"job": self.job}, FORMAT_VERSION)
                self.partial.touch()
            self._held = held.pop_all()
        return self

    def append(self, text: str) -> None:
        with writing(self.partial), self.partial.open("ab") as file:
            file.write(text.encode())

    def __exit__(self, failure: type[BaseException] | None, *_: object) -> None:
        with self._held, writing(self.partial):
            if failure is None:
                self.partial.replace(self.path)
                self.record.unlink()
            elif self.partial.stat().st_size:
                again = " The same command goes on from there." if self.job else ""
                log.warning("The lines so far are in %s.%s", self.partial, again)

    def _resume(self) -> None:
        remedy = f"Delete {self.partial} to start again."
        before = read_record(self.record, FORMAT_VERSION, remedy).get("job") if self.record.exists() else None
        # What an earlier release did not know of was not set.
        changed = differences(dict.fromkeys(self.job) | before, self.job) if before and self.job else ["input"]
        if changed:
            raise SpecDecError(
                f"{self.partial} holds the start of another run, which differs in: {', '.join(changed)}. "
                "Restore those to go on, choose another output, or delete that file to start again."
            )
        with self.partial.open("r+b") as file:
            whole = 0
            for line in file:
                if line.endswith(b"\n"):  # a kill can leave half a line
                    self.lines, whole = self.lines + 1, whole + len(line)
            file.truncate(whole)
        log.info("Going on after line %s", f"{self.lines:,}")
