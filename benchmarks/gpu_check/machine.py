"""The card and the versions."""

import torch

from benchmarks.gpu_check.session import Session
from specdec.evaluation.provenance import provenance


def run(session: Session) -> None:
    found = provenance(session.device, "graphs" if session.cuda else "uncaptured")
    hardware, versions = found["hardware"], found["versions"] | {"torch": str(torch.__version__)}
    if session.cuda:
        card = torch.cuda.get_device_properties(session.device)
        hardware |= {"memory_mib": card.total_memory >> 20, "capability": f"{card.major}.{card.minor}"}
        versions |= {"cuda": torch.version.cuda, "cudnn": torch.backends.cudnn.version()}
    session.report({"name": "hardware", **hardware})
    session.report({"name": "versions", **versions, "commit": found["commit"]})
