"""How Make builds `.venv`, with stand-ins for Python, pip and the GPU's driver."""

import os
import shutil
import subprocess
import sys

import pytest

from tests.runs import ROOT


def script(file, body):
    file.parent.mkdir(parents=True, exist_ok=True)
    file.write_text(f"#!/bin/sh\n{body}\n")
    file.chmod(0o755)


def make(folder, *arguments):
    for name in ("Makefile", "pyproject.toml"):
        shutil.copy(ROOT / name, folder)
    variables = {**os.environ, "PATH": f"{folder / 'bin'}:{os.environ['PATH']}", "MAKEFLAGS": ""}
    return subprocess.run(["make", *arguments], cwd=folder, env=variables, capture_output=True, text=True)


@pytest.mark.parametrize(
    ("system", "gpu", "offered", "cpu_index"),
    [
        ("Linux", False, "2.13.0", True),
        ("Linux", False, "2.13.0+cpu, 2.13.0", False),
        ("Linux", True, "2.13.0", False),
        ("Darwin", False, "2.13.0", False),
    ],
)
def test_the_demo_downloads_no_cuda_without_a_gpu(tmp_path, system, gpu, offered, cpu_index):
    script(tmp_path / "bin/uname", f"echo {system}")
    script(tmp_path / "bin/nvidia-smi", f"exit {int(not gpu)}")
    script(tmp_path / ".venv/bin/pip", f'if [ "$1" = index ]; then echo "{offered}"; else echo "$@" >> installs; fi')
    script(tmp_path / ".venv/bin/python", 'echo ran "$@"')
    assert "ran run.py experiment=t5_ende" in make(tmp_path, "demo", "PYTHON=true").stdout
    torch, package = (tmp_path / "installs").read_text().splitlines()
    assert "torch==" in torch and ("whl/cpu" in torch) == cpu_index and package.endswith("--editable .")


@pytest.mark.parametrize("target", ["demo", "check-wheel"])
def test_a_python_out_of_range_is_named_before_anything_is_installed(tmp_path, target):
    (tmp_path / "sitecustomize.py").write_text("import sys; sys.version_info = (3, 14, 0)")
    script(tmp_path / "bin/python3", f'PYTHONPATH={tmp_path} exec {sys.executable} "$@"')
    assert "needs Python 3.11 to 3.13" in make(tmp_path, target).stderr
    assert not (tmp_path / ".venv").exists()


def test_openvino_gets_an_environment_of_its_own_which_bench_is_told_of(tmp_path):
    script(tmp_path / "other/bin/pip", 'echo "$@" >> installs')
    assert make(tmp_path, "install-openvino", "PYTHON=true", "OPENVINO=other").returncode == 0
    *_, install, uninstall = (tmp_path / "installs").read_text().splitlines()
    assert "torch==" in install and "optimum-intel" in install and "openvino-telemetry" in uninstall
    commands = make(tmp_path, "--dry-run", "bench", "OPENVINO=other", "ARGS=bart").stdout
    assert commands.count("-m benchmarks") == 1 and "compare --openvino other/bin/python bart" in commands


def test_run_py_says_when_the_environment_is_not_active():
    done = subprocess.run([sys.executable, "-S", "-E", ROOT / "run.py", "--help"], capture_output=True, text=True)
    assert "source .venv/bin/activate" in done.stderr and "Traceback" not in done.stderr
