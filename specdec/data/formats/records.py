"""Records with a field for each side: JSON Lines and Parquet."""

import json
import zlib
from collections.abc import Iterator
from pathlib import Path
from typing import Any

from specdec.data.formats.base import Split, TextPair
from specdec.data.formats.lines import clean, open_binary, read_lines
from specdec.errors import SpecDecError

_NEST = "translation"  # Hugging Face's translation corpora keep the languages in a field of this name


class _Records(Split):
    def _pairs(self, records: Iterator[tuple[str, dict[str, Any]]]) -> Iterator[TextPair]:
        names: list[str] = []
        at = None
        for place, record in records:
            fields = _unnested(record)
            if at is None or names != list(fields):
                names = list(fields)
                if (at := self.positions(names, place)) is None:
                    raise self.lacking(place, "fields", names)
            source, target = (_text(fields[names[index]], names[index], place) for index in at)
            yield source, target


class JsonLines(_Records):
    def pairs(self) -> Iterator[TextPair]:
        for file in self.files:
            yield from self._pairs(_objects(file))


class Parquet(_Records):
    def pairs(self) -> Iterator[TextPair]:
        for file in self.files:
            yield from self._pairs(self._rows(file))

    def _rows(self, file: Path) -> Iterator[tuple[str, dict[str, Any]]]:
        import pyarrow.parquet

        number = 0
        with open_binary(file) as stream:
            try:
                table = pyarrow.parquet.ParquetFile(stream, page_checksum_verification=True)
                names = table.schema_arrow.names
                at = self.positions(names, str(file))
                columns = [names[index] for index in at] if at else None
                for batch in table.iter_batches(1000, columns=columns, use_threads=False):
                    for row in batch.to_pylist():
                        number += 1
                        yield f"{file}, row {number},", row
                if number != table.metadata.num_rows:  # a damaged page header can hide rows with no error
                    raise ValueError(f"{number:,} of its {table.metadata.num_rows:,} rows can be read")
            except (pyarrow.ArrowException, OSError, EOFError, ValueError, zlib.error) as error:
                raise SpecDecError(f"{file} is cut off or is not Parquet ({error}). Copy it again.") from error


def _objects(file: Path) -> Iterator[tuple[str, dict[str, Any]]]:
    for number, line in enumerate(read_lines(file), 1):
        if line.strip():
            place = f"{file}, line {number},"
            try:
                record = json.loads(line, strict=False)
            except (ValueError, RecursionError) as error:
                raise SpecDecError(
                    f"{place} is not JSON ({error}). Put one object on each line, in no array."
                ) from error
            if not isinstance(record, dict):
                raise SpecDecError(f"{place} is not a JSON object. Put one object on each line, in no array.")
            yield place, record


def _unnested(record: dict[str, Any]) -> dict[str, Any]:
    for name, value in record.items():
        if isinstance(value, dict) and name.strip().lower() == _NEST:
            return {key: other for key, other in record.items() if key != name} | value
    return record


def _text(value: object, name: str, place: str) -> str:
    if isinstance(value, list) and all(isinstance(sentence, str) for sentence in value):
        value = "\n".join(value)
    if value is None:
        return ""
    if not isinstance(value, str):
        raise SpecDecError(f"{place} has {value!r:.40} in the field {name!r}. Put text there.")
    try:
        value.encode()
    except UnicodeEncodeError as error:
        raise SpecDecError(f"{place} has half of a surrogate pair in the field {name!r}. Remove it.") from error
    return clean(value, place)
