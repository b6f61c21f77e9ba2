import csv

import pytest

from specdec.errors import SpecDecError
from tests.data.writers import PAIRS, lines, read, save, spreadsheet

BACKWARDS = [pair[::-1] for pair in PAIRS]


@pytest.mark.parametrize("quoting", [csv.QUOTE_MINIMAL, csv.QUOTE_ALL])
@pytest.mark.parametrize("separator", ",;\t|")
@pytest.mark.parametrize("header", [[], [("en", "de")]])
def test_any_separator_and_quoting_is_read_whatever_the_ending(tmp_path, header, separator, quoting):
    pairs = [*PAIRS, ("Two\nlines,\tand a tab.", '"Zitat."')]
    assert read(save(tmp_path / "set.csv", spreadsheet(header + pairs, delimiter=separator, quoting=quoting))) == pairs


@pytest.mark.parametrize(
    "rows",
    [
        [(" DE", "En "), *BACKWARDS],
        [("Source", "Target"), *PAIRS],
        [("id", "en", "de", "note"), *((1, *pair, "") for pair in PAIRS)],
        [("Our glossary", ""), ("Saved on", "Monday"), (), ("en", "de"), *PAIRS],
        [("en", "de"), *PAIRS[:2], ("", ""), ("en", "de"), *PAIRS[2:]],
        [(*pair, "", "") for pair in PAIRS],
    ],
    ids=["case-and-order", "usual-names", "other-columns", "titles", "joined-files", "empty-columns"],
)
def test_what_surrounds_the_two_columns_changes_nothing(tmp_path, rows):
    assert read(save(tmp_path / "set.csv", spreadsheet(rows))) == PAIRS


def test_excels_hint_is_not_a_pair(tmp_path):
    assert read(save(tmp_path / "set.csv", "sep=;\n" + spreadsheet(PAIRS, delimiter=";"))) == PAIRS


@pytest.mark.parametrize(
    "quoted",
    [
        [('"All of it."', '"Alles."')],
        [('"It opens.', '"Es beginnt.'), ('It ends."', 'Es endet."')],
        [('"It opens.', "„Es beginnt."), ('It ends."', "Es endet.“")],
        [('"Yes," she said.', "Ja.")],
    ],
)
def test_quotes_in_plain_tsv_are_text(tmp_path, quoted):
    pairs = [PAIRS[0], *quoted, PAIRS[3]]
    assert read(save(tmp_path / "set.tsv", lines(map("\t".join, pairs)))) == pairs


def test_a_carriage_return_does_not_end_a_row(tmp_path):
    assert read(save(tmp_path / "set.csv", "en,de\na\rb,c\n")) == [("a\rb", "c")]


def test_with_no_header_the_name_or_numbers_give_the_order(tmp_path):
    assert read(save(tmp_path / "set.de-en.tsv", lines(map("\t".join, BACKWARDS)))) == PAIRS
    numbered = save(tmp_path / "set.tsv", lines(f"7\t{de}\t{en}" for en, de in PAIRS))
    assert read(numbered, "3", "2") == PAIRS
    with pytest.raises(SpecDecError, match="has 3 columns"):
        read(numbered, "4", "2")


@pytest.mark.parametrize(
    ("text", "message"),
    [
        ("English,German\nOne.,Eins.\n", "it has 'English', 'German'"),
        ("Our glossary of terms,\nOne.,Eins.\n", "If that row is a title"),
        ("Our glossary of terms\nOne.,Eins.\n", "line 1, has 1 column and the table has 2"),
        ("1,One.,Eins.\n", "column numbers"),
        ("en,de\nOne, two.,Eins.\n", "line 2, has 3 columns"),
        ('en,de\nOne.,Eins.\n"Two.,Zwei.\n', "line 3, has a quoted cell that does not end"),
        ("en,de,EN\na,b,c\n", "'en' more than once"),
        ("One.\nTwo.\n", "has one column"),
    ],
)
def test_a_table_that_could_be_misread_is_refused(tmp_path, text, message):
    with pytest.raises(SpecDecError, match=message):
        read(save(tmp_path / "set.csv", text))
