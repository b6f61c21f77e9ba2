"""Systems in processes of their own. A function of the standard library stands in for each."""

import os
import shlex
import subprocess
import sys
from functools import partial
from pathlib import Path

import pytest

from benchmarks.processes import Described, Recipe, take_turns_apart
from specdec.errors import SpecDecError

pytestmark = pytest.mark.slow


def recipe(function, **given):
    return Recipe(partial(Described, function, "a stand-in"), **given)


def outputs(recipes, jobs):
    return {name: [turn.output for turn in own.turns] for name, own in take_turns_apart(recipes, jobs).items()}


def test_a_variable_is_set_for_one_system_alone():
    recipes = {"with": recipe(os.getenv, variables={"STAND_IN": "set"}), "without": recipe(os.getenv)}
    assert outputs(recipes, ["STAND_IN"]) == {"with": ["set"], "without": [None]}
    assert "STAND_IN" not in os.environ


def test_another_interpreter_needs_no_packages_and_may_print(tmp_path):
    python = tmp_path / "python"
    python.write_text(f'#!/bin/sh\nexec {shlex.quote(sys.executable)} -S "$@"\n')
    python.chmod(0o755)
    [record] = take_turns_apart({"bare": recipe(partial(print, flush=True), python=str(python))}, ["noise"]).values()
    assert record.about == "a stand-in" and [turn.output for turn in record.turns] == [None]


@pytest.mark.skipif(sys.platform != "linux", reason="reads /proc")
def test_systems_take_turns_are_stopped_while_they_wait_and_end_with_the_run(tmp_path):
    log = tmp_path / "turns"
    job = f"echo $PPID >> {log}; sleep 0.1; for id in $(sort -u {log}); do cut -d' ' -f3 /proc/$id/stat; done"
    states = outputs({name: recipe(subprocess.getoutput) for name in "ab"}, [job, job])
    first, second, *later = log.read_text().split()
    assert first != second and later == [first, second]
    assert [states[name][1].count("T") for name in "ab"] == [1, 1]
    assert not any(Path("/proc", process).exists() for process in later)


def test_a_system_that_fails_is_named():
    assert outputs({"whole": recipe(int)}, ["1"]) == {"whole": [1]}
    with pytest.raises(SpecDecError, match="process of broken ended with status 1"):
        outputs({"whole": recipe(str), "broken": recipe(int)}, ["one"])
