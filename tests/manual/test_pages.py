"""What the manual points at exists: pages, headings, files, Make targets, experiments and keys."""

import re
import shlex

import pytest

from tests.commands import succeed
from tests.manual.pages import PAGES, README, ROOT, blocks

each_page = pytest.mark.parametrize("page", PAGES, ids=lambda page: page.name)


def text(page):
    return page.read_text(encoding="utf-8")


def test_the_readme_lists_every_page():
    assert [page.name for page in PAGES[1:] if f"](docs/{page.name}) |" not in text(README)] == []


@each_page
def test_links_lead_to_files_and_headings_that_exist(page):
    for target, heading in re.findall(r"\]\((?!https?:)([^)#]*)#?([^)]*)\)", text(page)):
        file = page.parent / target if target else page
        assert file.exists(), target
        if heading:
            titles = re.findall(r"^#+ (.*)", text(file), re.MULTILINE)
            assert heading in [re.sub(r"[^\w -]", "", title.lower()).replace(" ", "-") for title in titles], heading


@each_page
def test_source_files_and_make_targets_exist(page):
    files = re.findall(r"`(\w+/[\w/]+\.(?:py|yaml|txt))`", text(page))
    assert [file for file in files if not ((ROOT / file).exists() or (ROOT / "specdec" / file).exists())] == []
    promised = text(ROOT / "tests/promises/interface.txt").splitlines()
    assert [
        line for line in re.findall(r"(?:^|`)(make [\w-]+)", text(page), re.MULTILINE) if line not in promised
    ] == []


def commands():
    for page in PAGES:
        lines = "".join(blocks(page, "sh") + blocks(page, "console")).replace("\\\n", "")
        yield from re.findall(r"run\.py (.*)", lines)


@pytest.mark.slow
@pytest.mark.parametrize("command", list(commands()))
def test_a_command_names_only_keys_that_exist(command, capsys):
    words = [word for word in shlex.split(command, comments=True) if "=" in word and "NAME" not in command]
    if "-m" in command.split() or "sweep=" in command:
        words = [re.sub(r",.*|range\(.*\)", "", word).replace("seed=", "seed=0") for word in words]
    assert "output_dir" in succeed(capsys, *words, "--cfg", "job").stdout
