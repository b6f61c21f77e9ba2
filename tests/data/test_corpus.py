import pytest

from specdec.data.corpora.corpus import MissingSplitError, find_split
from specdec.errors import SpecDecError
from tests.data import writers
from tests.data.writers import FORMATS, PAIRS, files_in, read, save


@pytest.mark.parametrize("write", FORMATS)
def test_a_split_lists_every_file_that_it_reads(tmp_path, write):
    write(tmp_path)
    assert sorted(find_split(tmp_path / "set", "en", "de").files) == files_in(tmp_path)


@pytest.mark.parametrize("write", [write for write in FORMATS if write is not writers.stories])
def test_a_split_may_be_named_by_one_of_its_files(tmp_path, write):
    write(tmp_path)
    assert read(files_in(tmp_path)[-1]) == PAIRS


@pytest.mark.parametrize(
    "names", [("SET.EN", "Set.De"), ("set.en.txt", "set.de.txt"), ("set.de-en.en", "set.de-en.de")]
)
def test_aligned_files_are_found_under_their_usual_names(tmp_path, names):
    folder = tmp_path / "Données [1] (a)"
    folder.mkdir()
    for name, text in zip(names, ("one", "eins"), strict=True):
        save(folder / name, text)
    assert read(folder / "set") == [("one", "eins")]


def test_shards_are_read_in_order_and_only_when_all_are_there(tmp_path):
    (tmp_path / "set-00001-of-00002.parquet").write_bytes(writers.translations(PAIRS[2:]))
    with pytest.raises(MissingSplitError, match="lacks set-00000-of-00002"):
        read(tmp_path / "set")
    (tmp_path / "set-00000-of-00002.parquet").write_bytes(writers.translations(PAIRS[:2]))
    assert read(tmp_path / "set") == PAIRS


def test_a_sample_never_stands_in_for_its_split(tmp_path):
    save(tmp_path / "test.first200.jsonl", '{"en": "a", "de": "b"}')
    with pytest.raises(MissingSplitError, match=r"The folder has test\.first200\.jsonl"):
        read(tmp_path / "test")


def test_the_missing_side_is_named(tmp_path):
    save(tmp_path / "set.en", "one")
    with pytest.raises(MissingSplitError, match=r"Cannot find \S*set\.de\. "):
        read(tmp_path / "set")


def test_an_unknown_ending_lists_the_known_ones(tmp_path):
    with pytest.raises(SpecDecError, match=r"does not end in \.jsonl"):
        read(save(tmp_path / "set.xlsx", "PK"))


def test_the_two_sides_must_differ(tmp_path):
    with pytest.raises(SpecDecError, match="both 'en'"):
        read(tmp_path / "set", "en", "en")


def test_a_star_joins_the_aligned_files_that_it_matches_in_the_order_of_their_names(tmp_path):
    folder = tmp_path / "Données [1]"
    folder.mkdir()
    for stem, pair in {"news.2010": ("two", "zwei"), "news.2009": ("one", "eins"), "talks": ("red", "rot")}.items():
        for side, text in zip(("en", "de"), pair, strict=True):
            save(folder / f"{stem}.{side}", text)
    assert read(folder / "news*") == [("one", "eins"), ("two", "zwei")]
    assert read(folder / "*", "de", "en") == [("eins", "one"), ("zwei", "two"), ("rot", "red")]
    assert sorted(find_split(folder / "*", "en", "de").files) == files_in(folder)


def test_a_star_passes_over_no_file_that_lacks_its_other_side(tmp_path):
    with pytest.raises(MissingSplitError):
        read(tmp_path / "*")
    for name in ("a.en", "a.de", "b.en"):
        save(tmp_path / name, "one")
    with pytest.raises(SpecDecError, match=r"Cannot find \S*b\.de\. "):
        read(tmp_path / "*")
