"""A program that was written against a release works in every later one. So `interface.txt` only ever gains lines."""

import re
from pathlib import Path

import pytest

from tests.promises.interface import lines

PROMISED = Path(__file__).with_name("interface.txt").read_text(encoding="utf-8").splitlines()


@pytest.fixture(scope="module")
def today():
    return list(lines())


def test_all_that_was_promised_is_there(today):
    assert [line for line in PROMISED if line not in today] == []


def test_all_that_is_public_is_promised(today):
    """Add the new lines to interface.txt. A new parameter of an old callable needs a default."""
    assert [line for line in today if line not in PROMISED] == []


def test_the_manual_names_every_key_setting_and_variable():
    manual = "".join(page.read_text(encoding="utf-8") for page in (Path(__file__).parents[2] / "docs").glob("*.md"))
    words = set(re.findall(r"\w+", " ".join(re.findall("`[^`\n]+`", manual))))
    names = [line.split()[1] for line in PROMISED if line.startswith(("key ", "setting ", "variable ", "task "))]
    assert [name for name in names if name.rpartition(".")[2] not in words] == []
