"""Training the Spec-Drafter, validated by the tokens a round that it really gets."""

import torch
from torch import Tensor

from specdec.config.training import MaskingConfig, OptimisationConfig
from specdec.data.batching import Batch
from specdec.decoding.drafters.spec import BlockDrafter
from specdec.decoding.engine import Engine
from specdec.evaluation.rounds import acceptance_by_position, tokens_per_round
from specdec.models.drafters.spec import SpecDrafter
from specdec.models.io.checkpoint import GenerationConfig
from specdec.models.transformer import Transformer
from specdec.training.glancing import Blocks, draw_prefix_lengths, glance, mask_blocks
from specdec.training.module import Decoded, Seq2SeqModule, Validation


class DrafterModule(Seq2SeqModule):
    network: SpecDrafter
    criterion = "tokens_per_round"

    def __init__(
        self,
        network: SpecDrafter,
        optimisation: OptimisationConfig,
        validation: Validation,
        masking: MaskingConfig,
        verifier: Transformer,
        generation: GenerationConfig,
    ) -> None:
        super().__init__(network, optimisation, validation)
        self.masking = masking
        # Inside a tuple the verifier is no submodule: it is not saved, optimised or put in training mode.
        self._frozen = verifier, generation

    @property
    def glancing_ratio(self) -> float:
        progress = self.global_step / max(self.trainer.max_steps, 1)
        return self.masking.glance_start + (self.masking.glance_end - self.masking.glance_start) * progress

    def loss(self, batch: Batch) -> tuple[Tensor, Tensor]:
        network, source = self.network, batch["source"]
        memory = network.encode(source, batch["source_lengths"])
        prefix_lengths = draw_prefix_lengths(batch["target_lengths"], self.masking.prefixes)
        blocks = mask_blocks(batch["target"], batch["target_lengths"], prefix_lengths, network.block_size, network.mask)

        def at_masks(blocks: Blocks) -> Tensor:
            return network.decode(blocks.tokens, blocks.layout, source, memory)[blocks.masked]

        ratio = self.glancing_ratio
        if ratio * network.block_size >= 1:  # or else even a block that is all wrong reveals nothing
            # Both passes start from this random state, so they share their dropout masks.
            dropout = int(torch.randint(2**62, (), device="cpu"))
            torch.manual_seed(dropout)
            with torch.no_grad():
                predictions = network.logits(at_masks(blocks)).max(-1).indices
            torch.clear_autocast_cache()  # weights cast without gradients must not be used again with them
            blocks = glance(blocks, predictions, ratio)
            torch.manual_seed(dropout)

        weights = self.masking.decay ** blocks.layout.offsets[blocks.masked].float()
        return (self.token_losses(at_masks(blocks), blocks.labels[blocks.masked]) * weights).sum(), weights.sum()

    def on_train_batch_start(self, batch: Batch, batch_idx: int) -> None:
        self.log("train/glancing_ratio", self.glancing_ratio)

    def engine(self) -> Engine:
        verifier, generation = self._frozen
        return Engine(verifier.to(self.device), generation, BlockDrafter(self.network))

    def scores(self, decoded: list[Decoded]) -> dict[str, float]:
        """Tokens a round, and for each position of the block the share of tokens drafted there that were kept."""
        rows = [one.row for one in decoded]
        scores = {"tokens_per_round": tokens_per_round(rows)}
        for position, counts in enumerate(acceptance_by_position(rows), 1):
            scores[f"acceptance_{position}"] = counts["kept"] / counts["drafted"]
        return scores
