"""Reading back what W&B wrote offline: protocol buffers in LevelDB's log format, after a header of seven bytes."""

import json
import struct
from dataclasses import dataclass
from pathlib import Path

from wandb.proto.wandb_internal_pb2 import Record

_BLOCK, _HEADER = 32768, struct.Struct("<IHB")  # checksum, length, kind of fragment
_WHOLE, _LAST = 1, 4


@dataclass
class OfflineRun:
    folder: Path
    records: list

    def of(self, kind):
        return [getattr(record, kind) for record in self.records if record.HasField(kind)]

    @property
    def start(self):
        return self.of("run")[0]

    @property
    def config(self):
        return _values(self.start.config.update)

    @property
    def history(self):
        return [_values(row.item) for row in self.of("history")]

    @property
    def exit_code(self):
        [ending] = self.of("exit")
        return ending.exit_code

    def logged(self, name):
        return [row[name] for row in self.history if name in row]

    def table(self, name):
        return json.loads((self.folder / "files" / self.logged(f"{name}.path")[-1]).read_text(encoding="utf-8"))


def offline_runs(output_dir):
    """In the order in which they started."""
    runs = [OfflineRun(file.parent, list(_records(file))) for file in output_dir.glob("wandb/offline-run-*/*.wandb")]
    return sorted(runs, key=lambda run: run.folder.name)


def _values(items):
    return {item.key or ".".join(item.nested_key): json.loads(item.value_json) for item in items}


def _records(file):
    data, at, pending = file.read_bytes(), 7, b""
    while at < len(data):
        if _BLOCK - at % _BLOCK < _HEADER.size:
            at += _BLOCK - at % _BLOCK
            continue
        _, length, kind = _HEADER.unpack_from(data, at)
        pending += data[at + _HEADER.size : at + _HEADER.size + length]
        at += _HEADER.size + length
        if kind in (_WHOLE, _LAST):
            yield Record.FromString(pending)
            pending = b""
