"""The card and the versions."""

import torch

from benchmarks.gpu_check.harness import Harness
from specdec.evaluation.provenance import provenance


def run(harness: Harness) -> None:
    found = provenance(harness.device, "graphs" if harness.cuda else "uncaptured")
    hardware, versions = found["hardware"], found["versions"] | {"torch": str(torch.__version__)}
    if harness.cuda:
        card = torch.cuda.get_device_properties(harness.device)
        hardware |= {"memory_mib": card.total_memory >> 20, "capability": f"{card.major}.{card.minor}"}
        versions |= {"cuda": torch.version.cuda, "cudnn": torch.backends.cudnn.version()}
    harness.report({"name": "hardware", **hardware})
    harness.report({"name": "versions", **versions, "commit": found["commit"]})
