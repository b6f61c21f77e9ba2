import csv
import random

import pytest

from specdec.errors import SpecDecError
from tests.damage import TRIALS
from tests.data.writers import PAIRS, lines, read, save, spreadsheet

BACKWARDS = [pair[::-1] for pair in PAIRS]


def tabs(rows):
    return lines(map("\t".join, rows))


@pytest.mark.parametrize("quoting", [csv.QUOTE_MINIMAL, csv.QUOTE_ALL])
@pytest.mark.parametrize("separator", ",;\t|")
def test_any_separator_and_quoting_is_read_whatever_the_ending(tmp_path, separator, quoting):
    pairs = [*PAIRS, ("Two\nlines,\tand a tab.", '"Zitat."')]
    file = save(tmp_path / "set.csv", spreadsheet([("en", "de"), *pairs], delimiter=separator, quoting=quoting))
    assert read(file) == pairs
    save(file, spreadsheet(pairs, delimiter=separator, quoting=quoting))
    assert read(file, columns=[1, 2], separator=separator) == pairs
    save(file, spreadsheet(PAIRS, delimiter=separator, quoting=quoting))
    assert read(file, "1", "2") == PAIRS


@pytest.mark.parametrize(
    "rows",
    [
        [(" DE", "En "), *BACKWARDS],
        [("de:", "en:"), *BACKWARDS],
        [("translation.de", "translation.en"), *BACKWARDS],
        [("Source", "Target"), *PAIRS],
        [("id", "en", "de", "note"), *((1, *pair, "") for pair in PAIRS)],
        [("Our glossary", ""), ("Saved on", "Monday"), (), ("en", "de"), *PAIRS],
        [("en", "de"), *PAIRS[:2], ("", ""), ("en", "de"), *PAIRS[2:]],
        [(*pair, "", "") for pair in [("en", "de"), *PAIRS]],
        [("from", "to", "source", "target"), *(("en", "de", *pair) for pair in PAIRS)],
    ],
    ids=["case", "colons", "flattened", "usual-names", "other-columns", "titles", "joined", "empty-columns", "tags"],
)
def test_what_surrounds_the_two_columns_changes_nothing(tmp_path, rows):
    assert read(save(tmp_path / "set.csv", spreadsheet(rows))) == PAIRS


def test_the_rule_under_a_markdown_header_is_no_example(tmp_path):
    table = lines(["| en | de |", "|:---|---:|", "| Good morning. | Guten Morgen. |"])
    assert read(save(tmp_path / "set.csv", table)) == [("Good morning.", "Guten Morgen.")]


def test_a_flattened_language_is_not_taken_for_a_column_of_its_name(tmp_path):
    file = save(tmp_path / "set.csv", "id,en,translation.en,translation.id\n7,x,One,Satu\n")
    assert read(file, "en", "id") == [("One", "Satu")]


@pytest.mark.parametrize(
    ("header", "row"),
    [
        ("en,target,source", "One,Eins,web"),
        ("source,de,target", "One,Eins,all"),
        ("a,b,source,target", "One,Eins,en,de"),
    ],
)
def test_source_and_target_are_not_taken_for_the_text_where_they_may_be_labels(tmp_path, header, row):
    file = save(tmp_path / "set.csv", lines([header, row]))
    with pytest.raises(SpecDecError, match=r"Set data\.columns"):
        read(file)
    assert read(file, columns=header.split(",")[:2]) == [("One", "Eins")]


def test_excels_hint_is_not_a_pair(tmp_path):
    assert read(save(tmp_path / "set.csv", "sep=;\n" + spreadsheet(PAIRS, delimiter=";")), "1", "2") == PAIRS


@pytest.mark.parametrize("name", ["set.tsv", "set.de-en.tsv", "set.en-de.tsv"])
@pytest.mark.parametrize(
    "header",
    [
        ("German", "English"),
        ("German (Germany)", "English (United States)"),
        ("German:", "English:"),
        ("Text in German, as revised", "Text in English"),
        ("Dt.", "Engl."),
        ("德语", "英语"),
    ],
)
def test_other_names_are_refused_until_a_key_gives_them(tmp_path, name, header):
    file = save(tmp_path / name, tabs([header, *BACKWARDS]))
    with pytest.raises(SpecDecError, match=r"it has .* Set data\.columns"):
        read(file)
    assert read(file, columns=header[::-1]) == read(file, *header[::-1]) == PAIRS


def test_with_no_header_only_the_name_or_numbers_give_the_order(tmp_path):
    assert read(save(tmp_path / "set.de-en.tsv", tabs(BACKWARDS))) == PAIRS
    file = save(tmp_path / "set.tsv", tabs(BACKWARDS))
    with pytest.raises(SpecDecError, match=r"data\.columns=\[1,2\]"):
        read(file)
    assert read(file, columns=[2, 1]) == PAIRS
    save(file, tabs(("7", *pair) for pair in BACKWARDS))
    assert read(file, "3", "2") == PAIRS
    assert read(save(tmp_path / "tags.tsv", tabs(("en", "de", *pair) for pair in PAIRS)), columns=[3, 4]) == PAIRS
    for outside in ("0", "4"):
        with pytest.raises(SpecDecError, match=f"does not have the columns '{outside}' and '2'"):
            read(file, outside, "2")


def test_columns_that_a_key_gives_are_never_replaced_by_others(tmp_path):
    file = save(tmp_path / "set.csv", "en,de,revised\nOne,Ein,Eins\n")
    assert read(file, columns=["en", "revised"]) == [("One", "Eins")]
    assert read(file, columns=[1, 2]) == [("One", "Ein")]
    with pytest.raises(SpecDecError, match="does not have the columns 'en' and 'revized'"):
        read(file, columns=["en", "revized"])
    with pytest.raises(SpecDecError, match="line 1, is a header"):
        read(file, columns=[1, 3])


@pytest.mark.parametrize(
    "quoted",
    [
        [('"All of it."', '"Alles."')],
        [('"It opens.', '"Es beginnt.'), ('It ends."', 'Es endet."')],
        [('"It opens.', "„Es beginnt."), ('It ends."', "Es endet.“")],
    ],
)
def test_quotes_in_tsv_are_text_if_the_file_or_a_key_shows_it(tmp_path, quoted):
    file = save(tmp_path / "set.tsv", tabs([("en", "de"), *quoted, *PAIRS]))
    assert read(file) == quoted + PAIRS
    save(file, tabs([("en", "de"), *quoted]))
    with pytest.raises(SpecDecError, match=r"data\.quoted=false"):
        read(file)
    assert read(file, quoted=False) == quoted


def test_quotes_that_a_spreadsheet_may_have_put_there_go_once_a_key_says_so(tmp_path):
    file = save(tmp_path / "set.tsv", 'en\tde\n"Yes, now."\t"Ja,\njetzt."\n')
    with pytest.raises(SpecDecError, match=r"data\.quoted=true"):
        read(file)
    assert read(file, quoted=True) == [("Yes, now.", "Ja,\njetzt.")]


def test_a_carriage_return_does_not_end_a_row(tmp_path):
    assert read(save(tmp_path / "set.csv", "en,de\na\rb,c\n")) == [("a\rb", "c")]


def test_rows_may_differ_in_their_empty_last_cells_once_a_key_says_so(tmp_path):
    file = save(tmp_path / "set.csv", "en,de,note\na,b\nc,d,,\n")
    with pytest.raises(SpecDecError, match=r"line 2, has 2 of 3 cells.*data\.ragged=true"):
        read(file)
    assert read(file, ragged=True) == [("a", "b"), ("c", "d")]
    for row in ("a", "a,b,c,d"):
        with pytest.raises(SpecDecError, match="line 2, has"):
            read(save(file, f"en,de,note\n{row}\n"), ragged=True)


@pytest.mark.parametrize(
    ("intact", "right", "wrong", "message"),
    [
        ('en,de,note\n"a, z",b,\n', '"', "", "line 2, has 4 of 3 cells"),
        ("id\ten\tde\tnote\n1\ta, z\tb\tok\n", "1\t", "", "line 2, has 3 of 4 cells"),
        ('en,de\n"a, z",b\n', 'z"', "z", "line 2, has a quoted cell that does not end"),
        ('en,de,id\n"a, z",b,1\n', "id", "EN", "'en' more than once"),
        ('en,de\n"a, z",b\nen,de\n', "b\nen,de", "b\nde,en", "line 3, is a second header"),
        ('en,de\n"a, z",b\nen,de\n', "b\nen,de", "b\nDE,EN", "line 3, is a second header"),
        ('Title,,\nid,en,de\n1,"a, z",b\n', "Title,,", "Languages,de,en", "line 2, is a second header"),
        ('Title,\nen,de\n"a, z",b\n', "Title,", "It is.,Es ist.", "a header with examples above it"),
        ('en,de\n"a, z",b\n\n', "\n\n", "\nTotal: 1\n", "line 3, has 1 of 2 cells"),
        ("en;de\na, z;b\n", ";", " ", "no one separator"),
    ],
)
def test_a_table_that_could_be_misread_is_refused(tmp_path, intact, right, wrong, message):
    assert read(save(tmp_path / "set.csv", intact)) == [("a, z", "b")]
    with pytest.raises(SpecDecError, match=message):
        read(save(tmp_path / "set.csv", intact.replace(right, wrong)))


def test_a_separator_that_could_be_either_is_asked_for(tmp_path):
    file = save(tmp_path / "set.csv", "Yes, now;Ja\n")
    with pytest.raises(SpecDecError, match=r"data\.separator"):
        read(file, "1", "2")
    assert read(file, "1", "2", separator=";") == [("Yes, now", "Ja")]


def test_no_cell_lost_or_gained_moves_text_to_another_column(tmp_path):
    generator = random.Random(0)
    for _ in range(TRIALS):
        names = ["en", "de", *generator.sample(["id", "note"], generator.randrange(3))]
        generator.shuffle(names)
        rows = [names, *([{"en": en, "de": de, "id": "7"}.get(name, "") for name in names] for en, de in PAIRS)]
        separator = generator.choice(",;\t")
        file = save(tmp_path / "set.csv", spreadsheet(rows, delimiter=separator))
        assert read(file) == PAIRS
        row, at = generator.choice(rows), generator.randrange(len(names))
        row[at : at + 1] = generator.choice([[], [row[at], "more"], ["", row[at]]])
        with pytest.raises(SpecDecError, match=r"set\.csv"):
            read(save(file, spreadsheet(rows, delimiter=separator)))
