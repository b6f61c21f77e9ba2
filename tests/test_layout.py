"""Imports run one way, and the manual's links lead somewhere."""

import ast
import re
from pathlib import Path

import pytest

ROOT = Path(__file__).resolve().parents[1]
LEVELS = {"models": 0, "data": 0, "decoding": 1, "decoder": 2, "training": 3, "evaluation": 3, "tasks": 4, "cli": 5}


def imported(file):
    for node in ast.walk(ast.parse(file.read_text(encoding="utf-8"))):
        if isinstance(node, ast.ImportFrom):
            yield from (f"{node.module}.{alias.name}" for alias in node.names)
        elif isinstance(node, ast.Import):
            yield from (alias.name for alias in node.names)


@pytest.mark.parametrize("layer", LEVELS)
def test_a_layer_imports_only_those_below_it(layer):
    files = [*(ROOT / "specdec").glob(f"{layer}.py"), *(ROOT / "specdec" / layer).rglob("*.py")]
    forbidden = tuple(
        f"specdec.{other}." for other, level in LEVELS.items() if level >= LEVELS[layer] and other != layer
    )
    if layer == "training":  # validation scores its outputs as an evaluation does
        forbidden = tuple(name for name in forbidden if name != "specdec.evaluation.")
    assert files
    assert [(file.name, name) for file in files for name in imported(file) if f"{name}.".startswith(forbidden)] == []


@pytest.mark.parametrize(
    "page", [ROOT / "README.md", *sorted((ROOT / "docs").glob("*.md"))], ids=lambda page: page.name
)
def test_links_lead_to_files_and_headings_that_exist(page):
    for target, heading in re.findall(r"\]\((?!https?:)([^)#]*)#?([^)]*)\)", page.read_text(encoding="utf-8")):
        file = page.parent / target if target else page
        assert file.exists(), target
        if heading:
            titles = re.findall(r"^#+ (.*)", file.read_text(encoding="utf-8"), re.MULTILINE)
            assert heading in [re.sub(r"[^\w -]", "", title.lower()).replace(" ", "-") for title in titles], heading
