"""Cut-off and garbled files end in a SpecDecError or a right result, and never in another exception."""

import gzip
from contextlib import suppress

import pytest

from specdec.errors import SpecDecError
from tests.damage import cut_off, damaged, garbled
from tests.data import writers
from tests.data.writers import FORMATS, PAIRS, files_in, read

pytestmark = pytest.mark.slow


def outcomes(folder, damage):
    """What is read, where anything is, each time that one of the files in `folder` is damaged."""
    assert read(folder / "set") == PAIRS
    for _ in damaged(files_in(folder), damage):
        try:
            yield read(folder / "set")
        except SpecDecError as error:
            assert str(folder) in str(error)


@pytest.mark.parametrize("write", [writers.tmx, writers.wmt_xml, writers.sgml, writers.parquet, writers.binarised])
def test_a_format_with_an_end_never_gives_part_of_a_cut_off_file(tmp_path, write):
    write(tmp_path)
    assert all(pairs == PAIRS for pairs in outcomes(tmp_path, cut_off))


@pytest.mark.parametrize("write", [writers.aligned, writers.tsv, writers.comma_separated, writers.json_lines])
def test_cut_off_lines_give_no_more_than_the_start_of_the_pairs(tmp_path, write):
    write(tmp_path)
    for pairs in outcomes(tmp_path, cut_off):
        for pair, whole in zip(pairs, PAIRS[: len(pairs)], strict=True):
            assert all(map(str.startswith, whole, pair))


@pytest.mark.parametrize("damage", [cut_off, garbled])
@pytest.mark.parametrize("write", FORMATS)
def test_a_damaged_gzip_file_is_refused_or_read_rightly(tmp_path, write, damage):
    write(tmp_path)
    for file in files_in(tmp_path):
        file.with_name(f"{file.name}.gz").write_bytes(gzip.compress(file.read_bytes(), mtime=0))
        file.unlink()
    assert all(pairs == PAIRS for pairs in outcomes(tmp_path, damage))


@pytest.mark.parametrize("write", FORMATS)
def test_a_garbled_place_spoils_no_other_pair(tmp_path, write):
    write(tmp_path)
    for pairs in outcomes(tmp_path, garbled):
        # A byte that is changed to another valid one cannot be noticed. A dictionary's reaches all its uses.
        spoilt = len(PAIRS) if write is writers.binarised else 1
        assert len(set(PAIRS) - set(pairs)) <= spoilt
        assert abs(len(pairs) - len(PAIRS)) <= 1


def test_no_zeroed_byte_hides_the_rows_of_a_parquet_file(tmp_path):
    whole, file = writers.parquet_bytes([{"en": "a", "de": "b"}] * 3), tmp_path / "set.parquet"
    file.write_bytes(whole)
    assert read(file) == [("a", "b")] * 3
    for at in range(len(whole)):
        file.write_bytes(whole[:at] + b"\0" + whole[at + 1 :])
        with suppress(SpecDecError):
            assert len(read(file)) == 3
