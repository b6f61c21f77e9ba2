"""The LightningModules, with their losses, optimisers, schedules and callbacks."""

from specdec.training.drafter import DrafterModule
from specdec.training.verifier import VerifierModule

__all__ = ["DrafterModule", "VerifierModule"]
