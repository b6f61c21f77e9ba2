"""Starting a drafter from its verifier's weights."""

import torch

from specdec.errors import SpecDecError, unknown
from specdec.models.drafters.spec import SpecDrafter
from specdec.models.transformer import Transformer

_ENCODER = ("embedding", "encoder.")
_PARTS = {"nothing": (), "encoder": _ENCODER, "all": (*_ENCODER, "decoder.", "memory.")}


@torch.no_grad()
def inherit(drafter: SpecDrafter, verifier: Transformer, parts: str) -> None:
    """Copy the verifier's embeddings and encoder, or with "all" its lowest decoder layers too."""
    if parts not in _PARTS:
        raise unknown("value of drafter.inherit", parts, _PARTS)
    theirs: dict[str, torch.Tensor] = dict(verifier.named_parameters())
    for name, weight in drafter.named_parameters():
        if name.startswith(_PARTS[parts]):
            # `memory` holds all decoder layers' projections in order, so a shallower decoder takes its start.
            given = theirs.get(name)
            if given is not None and name.startswith("memory."):
                given = given[: len(weight)]
            if given is None or given.shape != weight.shape:
                raise SpecDecError(
                    f"The drafter cannot take {name} from the verifier, whose shape differs. "
                    "Give the drafter the verifier's sizes under model.*, or set drafter.inherit=nothing."
                )
            weight.copy_(given)
