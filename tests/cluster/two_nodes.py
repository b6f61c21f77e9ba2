"""`python -m tests.cluster.two_nodes`: train, distil and evaluate on two nodes, and compare with one rank.

The nodes are two new network namespaces joined by a veth pair, so the machine's own network is not touched.
It needs Linux with user namespaces allowed, util-linux and iproute2.
"""

import json
import os
import subprocess
import sys
import tempfile
from contextlib import ExitStack, contextmanager
from pathlib import Path

from tests.runs import DRAFTER, LEARNING, ROOT, VERIFIER, assert_close_training, ended, run, started

ADDRESSES = ("10.0.0.1", "10.0.0.2")
UNSHARE = ("unshare", "--user", "--map-root-user", "--net")


@contextmanager
def two_nodes():
    """Yields, for each node, what to put before a command to run it there. This process is on the first."""
    holding = ["unshare", "--net", "sh", "-c", "echo; exec cat"]  # lives until its input is closed
    with subprocess.Popen(holding, stdin=subprocess.PIPE, stdout=subprocess.PIPE) as holder:
        holder.stdout.readline()
        nodes = ([], ["nsenter", f"--target={holder.pid}", "--net"])
        subprocess.run(f"ip link add node0 type veth peer name node1 netns {holder.pid}".split(), check=True)
        for number, (node, address) in enumerate(zip(nodes, ADDRESSES, strict=True)):
            for step in (f"address add {address}/24 dev node{number}", f"link set node{number} up", "link set lo up"):
                subprocess.run([*node, "ip", *step.split()], check=True)
        yield nodes


def run_on(nodes, folder, *arguments):
    with ExitStack() as stack:
        processes = []
        for number, node in enumerate(nodes):
            place = {"MASTER_ADDR": ADDRESSES[0], "MASTER_PORT": "29500", "NODE_RANK": str(number)}
            place |= {"GLOO_SOCKET_IFNAME": f"node{number}", "SPECDEC_CACHE": str(folder / "cache of the nodes")}
            command = (ROOT / "run.py", *arguments, "trainer.num_nodes=2")
            processes.append(stack.enter_context(started(folder, *command, before=node, **place)))
        for status, errors in map(ended, processes):
            assert status == 0, errors


def results(output_dir):
    """All of an evaluation that is not a time."""
    systems = json.loads((output_dir / "report.json").read_text())["systems"]
    return {
        name: ((output_dir / f"{name}.txt").read_text(), [figures[key] for key in ("bleu", "tokens_per_round")])
        for name, figures in systems.items()
    }


def compare(nodes, folder):
    os.environ["SPECDEC_CACHE"] = str(folder / "cache")
    run(folder, *VERIFIER, *LEARNING)
    run(folder, *DRAFTER, "data.limit=9")
    run_on(nodes, folder, *DRAFTER, "data.limit=9", "output_dir=drafter")
    assert_close_training(folder / "drafter", folder / "outputs/smoke/wmt14_ende_drafter")
    print("Distillation and training on two nodes: the losses, gradient norms and weights of one rank.")
    for examples in (9, 1):
        command = ("experiment=wmt14_ende_eval", "debug=smoke", f"data.limit={examples}")
        run(folder, *command, "output_dir=one")
        run_on(nodes, folder, *command, "output_dir=two")
        assert results(folder / "two") == results(folder / "one")
        print(f"Evaluation of {examples} on two nodes: the outputs, order and scores of one rank.")


def main():
    if sys.argv[1:] != ["inside"]:
        try:
            subprocess.run([*UNSHARE, "ip", "link", "add", "type", "veth"], check=True)
        except (OSError, subprocess.CalledProcessError) as error:
            sys.exit(f"This machine cannot make network namespaces with a veth pair ({error}). Nothing was tested.")
        os.execvp("unshare", [*UNSHARE, sys.executable, "-m", "tests.cluster.two_nodes", "inside"])
    with two_nodes() as nodes, tempfile.TemporaryDirectory() as folder:
        compare(nodes, Path(folder))


if __name__ == "__main__":
    main()
