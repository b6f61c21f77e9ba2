"""The readers on real files."""

import json

import pytest

from tests.data.writers import read


@pytest.mark.parametrize(
    ("path", "sides", "count", "source", "target"),
    [
        ("formats/tsv/newstest2013-sample.de-en.tsv", "en de", 50, "A Republican", "Eine republikanische"),
        ("formats/sgm/test", "fr en", 85, "Illhaeusern... enfin", "Illhaeusern... finally"),
        ("formats/tmx/tico19.en-fr.tmx", "fr en", 3071, "depuis combien", "about how long"),
        ("formats/wmt-xml/sample-src-ref.xml", "en ha", 1000, "Jeetendra", "Jeetandra"),
        ("formats/fairseq-bin/test", "de en", 6750, "wissen sie", "you know"),
        ("cnndm/test.first200.jsonl", "article highlights", 200, "(CNN)", "Membership"),
        ("wmt14-en-de/newstest2014", "en de", 3003, "Gutach", "Gutach"),
    ],
)
def test_real_files_are_read_whole(shared, path, sides, count, source, target):
    pairs = read(shared / path, *sides.split())
    assert len(pairs) == count
    assert all(map(all, pairs))
    assert pairs[0][0].startswith(source)
    assert pairs[0][1].startswith(target)


def test_a_real_tsv_file_keeps_its_quotes(shared):
    pairs = read(shared / "formats/tsv/newstest2013-sample.de-en.tsv")
    assert set(pairs) <= set(read(shared / "wmt14-en-de/newstest2013"))
    assert any(source.startswith('"') for source, _ in pairs)


def test_a_next_line_character_does_not_end_a_line(shared):
    pairs = read(shared / "wmt14-en-de/other-years/newstest2009")
    assert len(pairs) == 2525
    assert any("\x85" in target for _, target in pairs)


def test_stories_read_as_the_published_corpus_has_them(shared):
    records = map(json.loads, (shared / "cnndm/test.first200.jsonl").read_bytes().splitlines())
    records = [*records, *map(json.loads, (shared / "cnndm/validation.first1000.jsonl").read_bytes().splitlines())]
    published = {record["id"]: (record["article"], record["highlights"]) for record in records}
    names = sorted(file.stem for file in (shared / "cnndm/stories").iterdir())
    stories = dict(zip(names, read(shared / "cnndm/stories", "article", "highlights"), strict=True))
    common = stories.keys() & published.keys()
    assert len(common) == 10
    assert all(stories[name] == published[name] for name in common)
