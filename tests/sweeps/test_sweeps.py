import csv
import os
import signal
import subprocess
import sys
import time
from dataclasses import replace

import pytest

# On import it closes all logging handlers. Within a test, the one of rouge-score would take a captured stream with it.
import submitit  # noqa: F401

from specdec import cli
from specdec.cli.sweeps import jobs
from specdec.cli.usage import options
from tests.commands import brief_training, on_pair, pair, read, run, succeed


def table(folder):
    return list(csv.DictReader((folder / "sweep.csv").read_text(encoding="utf-8").splitlines()))


@pytest.fixture
def configs(monkeypatch):
    """The config of each job, which is not run."""
    seen = []
    monkeypatch.setattr(jobs, "_in_a_process", lambda config, _: seen.append(config) or {"number": len(seen)})
    return seen


def test_a_failed_job_does_not_lose_the_others(capfd, tmp_path):
    folder = tmp_path / "mes résultats, [1]"
    stdout, _, error = run(capfd, *on_pair(folder), "-m", "evaluation.beta=2,0,5", "data.limit=4")
    assert error.startswith("1 of 3 jobs failed") and "job 1: beta must be" in error
    rows = table(folder)
    assert [(row["evaluation.beta"], row["status"]) for row in rows] == [("2", "done"), ("0", "failed"), ("5", "done")]
    for job in (0, 2):
        report = read(folder / str(job) / "report.json")
        assert rows[job]["relaxed/bleu"] == f"{report['systems']['specdec_relaxed']['bleu']:.2f}"
        assert "SpecDec strict" in (folder / str(job) / "stdout.txt").read_text(encoding="utf-8")
    assert stdout.count("status") == 1 and "SpecDec strict" not in stdout
    assert (folder / "sweep.png").read_bytes().startswith(b"\x89PNG") and (folder / "sweep.md").exists()


def test_jobs_that_train_at_once_share_their_prepared_data(capfd, tmp_path, monkeypatch):
    monkeypatch.setenv("SPECDEC_CACHE", str(tmp_path / "cache"))
    launcher = ["hydra/launcher=submitit_local", "hydra.launcher.cpus_per_task=1"]  # SLURM's launcher, without SLURM
    succeed(capfd, "-m", *brief_training(tmp_path), *launcher, "optimisation.learning_rate=1e-3,1e-2")
    assert [(row["status"], "valid/bleu" in row) for row in table(tmp_path)] == [("done", True)] * 2
    assert len({(tmp_path / job / "model" / "model.safetensors").read_bytes() for job in "01"}) == 2
    assert len([folder for folder in (tmp_path / "cache" / "prepared").iterdir() if folder.is_dir()]) == 1


def test_the_ranks_of_a_job_do_not_start_the_sweep_again(capfd, tmp_path, monkeypatch):
    monkeypatch.setenv("GLOO_SOCKET_IFNAME", "lo")
    stderr = succeed(capfd, "-m", *on_pair(tmp_path), "trainer.devices=2", "data.limit=2").stderr
    assert stderr.count("Job 0:") == 1 and read(tmp_path / "0" / "report.json")["ranks"] == 2


def test_jobs_generate_side_by_side_each_into_its_own_file(capfd, tmp_path):
    arguments = ["task=generate", f"input={pair()}/test.src", "output=out.txt", "decoding.beta=1,5", "decoding.tau=9"]
    succeed(capfd, "-m", *on_pair(tmp_path), *arguments, "hydra/launcher=joblib", "hydra.launcher.n_jobs=2")
    strict, relaxed = ((tmp_path / job / "out.txt").read_bytes() for job in "01")
    assert strict == (pair() / "test.tgt").read_bytes() != relaxed


def test_a_killed_job_is_one_failure_and_a_killed_sweep_leaves_no_job_running(tmp_path):
    os.mkfifo(pipe := tmp_path / "pipe")  # a job waits for its input there
    command = [sys.executable, cli.CONF.parent / "run.py", "-m", *on_pair(tmp_path), "task=generate", f"input={pipe}"]
    with subprocess.Popen([*command, "seed=1,2"], stderr=subprocess.PIPE, text=True) as sweep:
        with pipe.open("w"):
            [job] = subprocess.check_output(["pgrep", "-P", str(sweep.pid)]).split()
            os.kill(int(job), signal.SIGKILL)
        while not (tmp_path / "1" / "job.json").exists() and sweep.poll() is None:
            time.sleep(0.05)
        with pipe.open("w"):
            sweep.kill()
            sweep.communicate(timeout=120)  # until the job too has let go of standard error
    assert read(tmp_path / "0" / "job.json")["error"] == "Its process was killed by SIGKILL."


def test_an_interrupted_sweep_shows_what_has_finished_and_nothing_of_an_earlier_one(capsys, tmp_path, monkeypatch):
    def job(config, _):
        if config.seed == 8:
            raise KeyboardInterrupt
        return {"number": config.seed}

    monkeypatch.setattr(jobs, "_in_a_process", job)
    succeed(capsys, "-m", *on_pair(tmp_path), "seed=range(4)")
    assert run(capsys, "-m", *on_pair(tmp_path), "seed=7,8,9").error == "130"
    assert [(row["seed"], row["number"]) for row in table(tmp_path)] == [("7", "7.00"), ("8", "")]


def test_all_jobs_go_under_one_folder_whatever_is_swept(capsys, tmp_path, monkeypatch, configs):
    monkeypatch.chdir(tmp_path)
    succeed(capsys, "-m", "experiment=toy_eval,t5_ende", "drafter.path=copy,é b")
    assert [config.output_dir for config in configs] == [str(tmp_path / "outputs/default" / job) for job in "0123"]
    assert [row["drafter.path"] for row in table(tmp_path / "outputs/default")] == ["copy", "é b"] * 2
    monkeypatch.setenv("HOME", str(tmp_path / "home"))
    succeed(capsys, "-m", "experiment=toy_eval", "output_dir=~/sweep")
    assert {path.name for path in tmp_path.iterdir()} == {"outputs", "home"}


@pytest.mark.parametrize("name", options([cli.CONF], "sweep"))
def test_each_ready_sweep_makes_jobs_that_differ_in_a_folder_of_its_own(name, capsys, tmp_path, monkeypatch, configs):
    monkeypatch.chdir(tmp_path)
    experiment = "multi30k_ende_eval" if name in ("block_size", "beta_tau") else "multi30k_ende_drafter"
    succeed(capsys, f"experiment={experiment}", f"sweep={name}")
    distinct = {repr(replace(config, output_dir="", logger={})) for config in configs}
    assert len(table(tmp_path / "outputs" / f"{experiment}_{name}")) == len(distinct) >= 5
    assert len({config.trainer["max_steps"] for config in configs}) == 1


def test_typed_values_replace_those_of_a_ready_sweep(capsys, tmp_path, configs):
    succeed(capsys, *on_pair(tmp_path), "sweep=beta_tau", "evaluation.beta=4", "evaluation.tau=1,7")
    assert [(config.evaluation.beta, config.evaluation.tau) for config in configs] == [(4, 1), (4, 7)]


def test_the_slurm_launcher_composes(capsys):
    shown = succeed(capsys, "experiment=toy_drafter", "hydra/launcher=slurm", "--cfg", "hydra", "-p", "hydra.launcher")
    assert "SlurmLauncher" in shown.stdout and "gpus_per_node: 1" in shown.stdout
