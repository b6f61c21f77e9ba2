"""Training on two ranks, over gloo on the loopback interface, and runs that are really killed."""

import signal

import pytest
import torch

from specdec.training.drafter import DrafterModule
from tests.forks import free_port, started
from tests.runs import (
    DRAFTER,
    ROOT,
    VERIFIER,
    assert_close_training,
    assert_same_training,
    checkpoint,
    ended,
    first_gradient,
    refusal,
    run,
)

pytestmark = pytest.mark.slow

RUN = str(ROOT / "run.py")
# Nine validation examples do not divide between two ranks.
LONGER = (*DRAFTER, "trainer.max_steps=7", "data.limit=9")


@pytest.fixture(scope="module")
def folder(tmp_path_factory):
    folder = tmp_path_factory.mktemp("cluster")
    run(folder, *VERIFIER)
    run(folder, *LONGER, "output_dir=whole")
    return folder


def test_two_ranks_compute_the_gradient_of_one_though_their_token_counts_differ(folder, monkeypatch):
    loss, counts = DrafterModule.loss, []

    def counted(module, batch):
        total, tokens = loss(module, batch)
        counts.append(int(tokens))
        return total, tokens

    monkeypatch.setattr(DrafterModule, "loss", counted)
    # Each batch carries the seed of its prefixes, glances and dropout. One example leaves a rank none to validate.
    command = (*DRAFTER, "trainer.max_steps=1", "trainer.gradient_clip_val=null", "optimisation.tokens_per_update=1024")
    run(folder, *command, "data.limit=1", "output_dir=one")
    run(folder, *command, "data.limit=1", "output_dir=two", "trainer.devices=2")
    assert counts[4:] == counts[:4:2] and sum(counts[:4:2]) != sum(counts[1:4:2])
    torch.testing.assert_close(first_gradient(folder / "two"), first_gradient(folder / "one"), atol=1e-6, rtol=1e-4)
    assert_close_training(folder / "two", folder / "one")


def test_a_run_killed_while_it_writes_a_checkpoint_ends_as_if_never_stopped(folder):
    with started(folder, RUN, *LONGER, "output_dir=killed", FAULT="kill-while-saving") as process:
        assert ended(process)[0] == -signal.SIGKILL
    assert checkpoint(folder / "killed")["global_step"] == 2 and list((folder / "killed").glob(".last.ckpt.*"))
    run(folder, *LONGER, "output_dir=killed")
    assert_same_training(folder / "killed", folder / "whole")
    assert not list((folder / "killed").glob(".last.ckpt.*"))


def test_a_schedulers_warning_goes_to_the_earlier_handler_once_training_has_saved(folder, monkeypatch):
    loss, saved = DrafterModule.loss, []

    def warned(module, batch):
        if module.global_step == 3:
            signal.raise_signal(signal.SIGUSR2)
        return loss(module, batch)

    monkeypatch.setattr(DrafterModule, "loss", warned)
    earlier = signal.signal(signal.SIGUSR2, lambda *_: saved.append(checkpoint(folder / "warned")["global_step"]))
    try:
        assert refusal(folder, *LONGER, "output_dir=warned") == 128 + signal.SIGUSR2
    finally:
        signal.signal(signal.SIGUSR2, earlier)
    assert saved == [3]


def test_a_rank_that_dies_ends_the_other_with_an_error_and_fewer_ranks_can_go_on(folder):
    # What srun gives each task of a job on one node.
    job = {"SLURM_NTASKS": "2", "SLURM_STEP_NUM_TASKS": "2", "SLURM_STEP_TASKS_PER_NODE": "2", "SLURM_NODEID": "0"}
    job |= {"SLURM_STEP_NODELIST": "127.0.0.1", "MASTER_PORT": free_port(), "FAULT": "kill-rank-1"}
    command = (RUN, *LONGER, "output_dir=bereft")
    with (
        started(folder, *command, **job, SLURM_PROCID="0", SLURM_LOCALID="0") as first,
        started(folder, *command, **job, SLURM_PROCID="1", SLURM_LOCALID="1") as second,
    ):
        status, errors = ended(first)
        assert ended(second)[0] == -signal.SIGKILL
    assert status == 1 and "cannot reach the other ranks" in errors and "Traceback" not in errors
    assert checkpoint(folder / "bereft")["global_step"] == 2
    run(folder, *LONGER, "output_dir=bereft")
    assert_close_training(folder / "bereft", folder / "whole")


def test_sigterm_to_any_rank_saves_and_the_ranks_end_with_the_weights_of_an_unbroken_run(folder):
    command = (*LONGER, "trainer.devices=2")
    with started(folder, RUN, *command, "output_dir=stopped", FAULT="terminate-rank-1") as process:
        assert ended(process)[0] == 128 + signal.SIGTERM
    assert checkpoint(folder / "stopped")["global_step"] == 4
    run(folder, *command, "output_dir=stopped")
    torchrun = ("-m", "torch.distributed.run", "--nproc-per-node=2", "--rdzv-backend=c10d")
    torchrun += ("--rdzv-endpoint=127.0.0.1:0", "--local-addr=127.0.0.1", "--start-method=fork", "--run-path", RUN)
    with started(folder, *torchrun, *LONGER, "output_dir=unbroken") as process:
        status, errors = ended(process)
    assert status == 0 and "An update is 2 × 1" in errors, errors
    assert_same_training(folder / "stopped", folder / "unbroken")
    assert_close_training(folder / "unbroken", folder / "whole")
