import io

import pytest

from specdec.data.formats.lines import MAX_LINE_LENGTH, arriving_lines, one_line, read_lines
from specdec.errors import SpecDecError


class Pipe(io.BufferedIOBase):
    def __init__(self, chunks):
        self.chunks = iter(chunks)

    def read1(self, size=-1):
        return next(self.chunks, b"")


def lines_of(*chunks, encoding=None):
    return [line for group in arriving_lines(Pipe(chunks), "input", encoding) for line in group]


def test_only_a_line_feed_or_crlf_ends_a_line():
    odd = "a\x85b\u2028c\x0bd\x0ce\rf"
    assert lines_of(f"{odd}\r\n\nlast".encode()) == [odd, "", "last"]
    assert one_line(odd) == "a b c d e f"


@pytest.mark.parametrize("encoding", ["utf-8", "utf-8-sig", "utf-16", "utf-32"])
def test_bytes_after_the_mark_may_arrive_one_at_a_time(encoding):
    content = "Gru\u0308ße 🌉\r\nzwei\n".encode(encoding)
    assert lines_of(content[:4], *(bytes([byte]) for byte in content[4:])) == ["Grüße 🌉", "zwei"]


@pytest.mark.parametrize("saved", ["cp1252", "utf-8-sig", "utf-16"])
def test_a_byte_order_mark_outranks_the_encoding_that_was_named(saved):
    assert lines_of("Grüße".encode(saved), encoding="cp1252") == ["Grüße"]


def test_a_line_is_given_before_more_is_read():
    def chunks():
        yield b"a\n"
        raise AssertionError("the reader waited")

    assert next(arriving_lines(Pipe(chunks()), "input")) == ["a"]


@pytest.mark.parametrize("content", [b"", b"\xef\xbb\xbf", b"\xff\xfe", b"\x1a"])
def test_an_empty_file_has_no_lines(content):
    assert lines_of(content) == []


@pytest.mark.parametrize(
    ("content", "message"),
    [
        ("one\nGrüße\n".encode("latin-1"), "line 2, is not UTF-8"),
        ("one\ntwo\n".encode("utf-16-le"), r"or UTF-16.*data\.encoding"),
        (b"one\rtwo\r", "carriage returns alone"),
        ("one\nü".encode()[:-1], "line 2, is not UTF-8"),
    ],
)
def test_what_is_not_text_is_refused_with_its_cause(content, message):
    assert lines_of("one\nGrüße\n".encode()) == ["one", "Grüße"]
    with pytest.raises(SpecDecError, match=message):
        lines_of(content)


def test_the_limit_on_a_line_is_exact(tmp_path):
    file = tmp_path / "long.txt"
    file.write_bytes(b"short\n" + b"x" * MAX_LINE_LENGTH + b"\r\n")
    assert [len(line) for line in read_lines(file)] == [5, MAX_LINE_LENGTH]
    file.write_bytes(b"short\n" + b"x" * (MAX_LINE_LENGTH + 1) + b"\nshort\n")
    with pytest.raises(SpecDecError, match="line 2, has over 1,000,000"):
        list(read_lines(file))


def test_a_long_line_is_composed_whatever_run_of_accents_it_has():
    [line] = lines_of(("e\u0301 " * 1000 + "\u0301\u0323" * 200_000 + " u\u0308").encode())  # minutes in one piece
    assert (line[:2000], len(line), line[-1]) == ("é " * 1000, 402_002, "ü")


def test_an_endless_line_is_refused_without_reading_on():
    with pytest.raises(SpecDecError, match="line 1, has over"):
        list(arriving_lines(Pipe(iter(lambda: b"x" * 65536, None)), "input"))
