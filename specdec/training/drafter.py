"""Training the Spec-Drafter, validated by the tokens a round that it really gets."""

from pathlib import Path
from typing import Any, cast

import torch
from torch import Tensor

from specdec.config.training import MaskingConfig
from specdec.data.batching import Batch, reseed
from specdec.data.tokenizers import Tokenizer
from specdec.decoding.drafters.spec import BlockDrafter
from specdec.decoding.engine import Engine
from specdec.errors import SpecDecError
from specdec.evaluation.rounds import acceptance_by_position, tokens_per_round
from specdec.models.drafters.spec import SpecDrafter
from specdec.models.io.checkpoint import Checkpoint
from specdec.models.transformer import Transformer
from specdec.training import inheritance
from specdec.training.arguments import section
from specdec.training.glancing import Blocks, draw_prefix_lengths, glance, mask_blocks
from specdec.training.module import Options, Seq2SeqModule, on_host
from specdec.training.networks import new_network, read_trainable
from specdec.training.validation import Decoded

_DECODER_LAYERS = 2  # the paper's drafter has a deep encoder and a shallow decoder


class DrafterModule(Seq2SeqModule):
    """Trains a Spec-Drafter that drafts `block_size` tokens a round for the model `verifier`.

    model: fields of `Architecture`, over the verifier's with two decoder layers, `block_positions` and `shifted`.
    inherit: what starts from the verifier's weights: "all", "encoder" or "nothing".
    masking: the keys of that name on the command line.
    tokenizer: in place of the verifier's own. A verifier that is a `Checkpoint` in memory needs one.
    seed: for the weights that start at random.
    options: those of `Seq2SeqModule`.
    """

    network: SpecDrafter
    criterion = "tokens_per_round"

    def __init__(
        self,
        verifier: str | Path | Checkpoint,
        block_size: int = 5,
        *,
        model: Options = None,
        inherit: str = "all",
        masking: Options = None,
        tokenizer: Tokenizer | None = None,
        seed: int | None = None,
        **options: Any,
    ) -> None:
        if (model or {}).get("block_size", block_size) != block_size:
            raise SpecDecError("block_size and model's block_size differ. Give only the first.")
        if not isinstance(verifier, Checkpoint):
            checkpoint, words = read_trainable(verifier, tokenizer)
        elif tokenizer is not None:
            checkpoint, words, verifier = verifier, tokenizer, verifier.folder
        else:
            raise SpecDecError("A verifier that is in memory brings no tokenizer. Give one.")
        frozen = cast(Transformer, checkpoint.network).requires_grad_(False)
        theirs = frozen.architecture
        shape = vars(theirs) | {"decoder_layers": min(theirs.decoder_layers, _DECODER_LAYERS)}
        shape |= {"block_positions": True, "shifted": True, "mask_token": words.vocabulary().get("<unk>")}
        shape |= model or {}
        network = cast(SpecDrafter, new_network(shape | {"block_size": block_size}, theirs.vocab_size, seed))
        inheritance.inherit(network, frozen, inherit)
        super().__init__(network, words, checkpoint.generation, **options)
        self.verifier_name, self.masking = str(verifier), section(MaskingConfig, "masking", masking)
        # Inside a tuple the verifier is no submodule: it is not saved, optimised or put in training mode.
        self._frozen = (frozen,)

    @property
    def verifier(self) -> Transformer:
        """The frozen verifier, on this module's device."""
        return self._frozen[0].to(self.device)

    def glancing_ratio(self, progress: float) -> float:
        """The share of wrong predictions that is revealed, as `progress` goes from 0 to 1. Override it for another."""
        return self.masking.glance_start + (self.masking.glance_end - self.masking.glance_start) * progress

    def _ratio(self) -> float:
        """A run of unknown length stays at its start."""
        total = self.total_steps
        return self.glancing_ratio(min(self.global_step / total, 1) if total else 0.0)

    def loss(self, batch: Batch) -> tuple[Tensor, Tensor]:
        network, source = self.network, batch["source"]
        memory = network.encode(source, batch["source_lengths"])
        prefix_lengths = draw_prefix_lengths(batch["target_lengths"], self.masking.prefixes)
        blocks = mask_blocks(batch["target"], batch["target_lengths"], prefix_lengths, network.block_size, network.mask)

        def at_masks(blocks: Blocks) -> Tensor:
            """The logits: the output layer runs only where there is a loss."""
            return network.logits(blocks.masks()(network.decode(blocks.tokens, blocks.layout, source, memory)))

        ratio = self._ratio()
        if ratio * network.block_size >= 1:  # or else even a block that is all wrong reveals nothing
            # Both passes start from this random state, so they share their dropout masks.
            dropout = int(torch.randint(2**62, (), device="cpu"))
            reseed(dropout, self.device)
            with torch.no_grad():
                predictions = at_masks(blocks).max(-1).indices
            torch.clear_autocast_cache()  # weights cast without gradients must not be used again with them
            blocks = glance(blocks, predictions, ratio)
            reseed(dropout, self.device)

        masks = blocks.masks()
        weights = self.masking.decay ** masks(blocks.layout.offsets).float()
        return masks.total(self.token_losses(at_masks(blocks), masks(blocks.labels)) * weights), masks.total(weights)

    def on_train_batch_start(self, batch: Batch, batch_idx: int) -> None:
        self.log("train/glancing_ratio", on_host(self._ratio()))

    def engine(self) -> Engine:
        return Engine(self.verifier, self.generation, BlockDrafter(self.network))

    def settings(self) -> dict[str, Any]:
        return {"block_size": self.network.block_size, "batch_size": self.validation.batch_size, "num_beams": 1}

    def scores(self, decoded: list[Decoded]) -> dict[str, float]:
        """Tokens a round, and for each position of the block the share of tokens drafted there that were kept."""
        requests = [one.request for one in decoded]
        scores = {"tokens_per_round": tokens_per_round(requests)}
        for position, counts in enumerate(acceptance_by_position(requests), 1):
            scores[f"acceptance_{position}"] = counts["kept"] / counts["drafted"]
        return scores
