"""Training the verifier: an ordinary Transformer, validated by the BLEU of its greedy output."""

import torch
from sacrebleu.metrics import BLEU
from torch import Tensor

from specdec.data.batching import Batch
from specdec.data.datamodule import Example
from specdec.data.tokenizers import Tokenizer
from specdec.decoding.engine import Engine
from specdec.models.checkpoint import GenerationConfig
from specdec.models.transformer import Transformer
from specdec.training.module import Optimisation, Seq2SeqModule

_ORDERS = 4


class VerifierModule(Seq2SeqModule):
    network: Transformer

    def __init__(
        self, network: Transformer, optimisation: Optimisation, generation: GenerationConfig, tokenizer: Tokenizer
    ) -> None:
        super().__init__(network, optimisation)
        self.generation, self.tokenizer = generation, tokenizer

    def loss(self, batch: Batch) -> tuple[Tensor, Tensor]:
        target = batch["target"]
        inputs = torch.nn.functional.pad(target[:, :-1], (1, 0), value=self.generation.start)
        hidden = self.network.decode(inputs, self.network.encode(batch["source"], batch["source_lengths"]))
        real = torch.arange(target.shape[1], device=target.device) < batch["target_lengths"][:, None]
        return self.token_losses(hidden[real], target[real]).sum(), real.sum()

    def count(self, examples: list[Example]) -> list[int]:
        if not examples:
            return [0] * (2 * _ORDERS + 2)
        rows = self.decode(Engine(self.network, self.generation), examples)
        outputs = [self.tokenizer.decode(row.tokens) for row in rows]
        bleu = BLEU(force=True).corpus_score(outputs, [[example.reference for example in examples]])
        return [*bleu.counts, *bleu.totals, bleu.sys_len, bleu.ref_len]

    def scores(self, counts: list[int]) -> dict[str, float]:
        matches, totals, (length, reference_length) = counts[:_ORDERS], counts[_ORDERS:-2], counts[-2:]
        return {"bleu": BLEU.compute_bleu(matches, totals, length, reference_length, smooth_method="exp").score}
