"""Which rank this process is, and on which device: from the config, or from torchrun's or SLURM's environment."""

import os
from dataclasses import replace
from typing import Any

import torch

from specdec.cluster.ranks import Ranks
from specdec.config import Config
from specdec.errors import SpecDecError
from specdec.models.devices import find_device


def place(config: Config) -> tuple[Ranks, str | None, bool]:
    """This process's rank, where the ranks meet if not in a file, and whether a launcher has started them all."""
    options, environment = config.trainer, os.environ
    device = find_device(config.device)
    on_gpus = options.get("accelerator") != "cpu" and device.type == "cuda"
    devices, nodes = _devices(options.get("devices"), on_gpus), options.get("num_nodes")
    if nodes is not None and (not isinstance(nodes, int) or nodes < 1):
        raise SpecDecError(f"trainer.num_nodes must be a whole number of at least 1, not {nodes!r}.")

    address: str | None = "env://"
    if launched := _launched():
        rank, size, per_node, address = launched
        if size % per_node:
            raise SpecDecError(f"{size} ranks do not spread evenly over the nodes. Start as many on each.")
        if len(devices) not in (1, per_node) or nodes not in (None, size // per_node):
            raise SpecDecError(
                f"The launcher started {per_node} ranks on each of {size // per_node} nodes, which is not what "
                "trainer.devices and trainer.num_nodes say. Leave those two out."
            )
        devices = devices if len(devices) == per_node else list(range(per_node))
    elif nodes in (None, 1):
        rank, size, address = 0, len(devices), None
        devices = [device.index] if devices == [0] and device.index else devices
    else:
        node = environment.get("NODE_RANK", "")
        if not (node.isdecimal() and int(node) < nodes and {"MASTER_ADDR", "MASTER_PORT"} <= environment.keys()):
            raise SpecDecError(
                f"trainer.num_nodes={nodes} needs a launcher. Use torchrun or srun, or run this command on each node "
                f"with MASTER_ADDR, MASTER_PORT and NODE_RANK (0 to {nodes - 1}) set."
            )
        rank, size = int(node) * len(devices), nodes * len(devices)
    if on_gpus and max(devices) >= torch.cuda.device_count():
        raise SpecDecError(
            f"A rank needs GPU {max(devices)}, and this process sees {torch.cuda.device_count()}. Lower "
            "trainer.devices, or let every rank see all its node's GPUs (under SLURM, --gpus-per-node)."
        )
    return Ranks(rank, size, len(devices), tuple(devices) if on_gpus else ()), address, launched is not None


def _devices(asked: Any, on_gpus: bool) -> list[int]:
    if asked in ("auto", -1):
        return list(range(torch.cuda.device_count() if on_gpus else 1))
    if asked is None or (type(asked) is int and asked >= 1):
        return list(range(asked or 1))
    if on_gpus and isinstance(asked, list) and asked and all(type(index) is int and index >= 0 for index in asked):
        return asked
    raise SpecDecError(
        f"trainer.devices must be a number of at least 1, auto, or on GPUs a list such as [0,2], not {asked!r}."
    )


def _launched() -> tuple[int, int, int, str] | None:
    """The rank, the number of ranks in all and on a node, and their meeting place, under torchrun or SLURM."""
    environment = os.environ
    if int(environment.get("WORLD_SIZE") or 1) > 1 and "RANK" in environment:
        size = int(environment["WORLD_SIZE"])
        return int(environment["RANK"]), size, int(environment.get("LOCAL_WORLD_SIZE") or size), "env://"
    if int(environment.get("SLURM_NTASKS") or 1) > 1:
        from lightning.fabric.plugins.environments import SLURMEnvironment  # slow to import

        if SLURMEnvironment.detect():
            slurm = SLURMEnvironment()
            rank, size = slurm.global_rank(), slurm.world_size()
            per_node = -(-size // int(environment.get("SLURM_NNODES") or 1))
            if rank % per_node != slurm.local_rank():
                raise SpecDecError("SLURM has not numbered the tasks node by node. Set --ntasks-per-node.")
            return rank, size, per_node, f"tcp://{slurm.main_address}:{slurm.main_port}"
    return None


def on_device(config: Config, ranks: Ranks) -> Config:
    if ranks.size > 1 and config.device not in ("auto", "cpu", "cuda"):
        raise SpecDecError(f"device={config.device} is one device, for {ranks.size} ranks. Set trainer.devices alone.")
    if ranks.devices and config.device in ("auto", "cuda"):
        return replace(config, device=f"cuda:{ranks.devices[ranks.local_rank]}")
    if config.device == "auto" and config.trainer.get("accelerator") == "cpu":
        return replace(config, device="cpu")
    return config
