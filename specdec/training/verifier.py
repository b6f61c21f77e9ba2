"""Training the verifier: an ordinary Transformer, validated by the BLEU or ROUGE of its output."""

import torch
from torch import Tensor

from specdec.config.training import OptimisationConfig
from specdec.data.batching import Batch
from specdec.decoding.engine import Engine
from specdec.errors import unknown
from specdec.evaluation.scores import METRICS
from specdec.models.io.checkpoint import GenerationConfig
from specdec.models.transformer import Transformer
from specdec.training.module import Decoded, Seq2SeqModule, Validation

_CRITERIA = {"bleu": "bleu", "rouge": "rouge2"}


class VerifierModule(Seq2SeqModule):
    network: Transformer

    def __init__(
        self,
        network: Transformer,
        optimisation: OptimisationConfig,
        validation: Validation,
        generation: GenerationConfig,
        metric: str,
    ) -> None:
        super().__init__(network, optimisation, validation)
        if metric not in _CRITERIA:
            raise unknown("metric", metric, _CRITERIA)
        self.generation, self.metric, self.criterion = generation, metric, _CRITERIA[metric]

    def loss(self, batch: Batch) -> tuple[Tensor, Tensor]:
        target = batch["target"]
        inputs = torch.nn.functional.pad(target[:, :-1], (1, 0), value=self.generation.start)
        hidden = self.network.decode(inputs, self.network.encode(batch["source"], batch["source_lengths"]))
        real = torch.arange(target.shape[1], device=target.device) < batch["target_lengths"][:, None]
        return self.token_losses(hidden[real], target[real]).sum(), real.sum()

    def engine(self) -> Engine:
        return Engine(self.network, self.generation)

    def scores(self, decoded: list[Decoded]) -> dict[str, float]:
        return METRICS[self.metric]([one.output for one in decoded], [one.example.reference for one in decoded]).values
