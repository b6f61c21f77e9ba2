"""Classes such as a user writes, with no more of specdec than `Example`."""

import random

import lightning
import torch
from torch.nn.utils.rnn import pad_sequence
from torch.utils.data import DataLoader

from specdec.data.datamodule import Example
from specdec.training import VerifierModule


class Pairs(lightning.LightningDataModule):
    """Plain DataLoaders, which know nothing of ranks or of resuming. They shuffle, and put noise in the sources."""

    def __init__(self, train, valid, tokenizer):
        super().__init__()
        self.save_hyperparameters(logger=False)
        sources, targets = zip(*list(train.pairs())[:21], strict=True)
        self.pairs = list(zip(tokenizer.encode(sources), tokenizer.encode_targets(targets), strict=True))
        valid = list(valid.pairs())[:4]
        self.examples = [Example(tokenizer.encode([source])[0], target) for source, target in [*valid, valid[0]]]

    def train_dataloader(self):
        return DataLoader(self.pairs, batch_size=3, shuffle=True, collate_fn=collate)

    def val_dataloader(self):
        return DataLoader(self.examples, batch_size=2, collate_fn=list)


def collate(pairs):
    sources = [torch.tensor(source[random.randrange(2) :]) for source, _ in pairs]
    targets = [torch.tensor(target) for _, target in pairs]
    return {
        "source": pad_sequence(sources, batch_first=True),
        "source_lengths": list(map(len, sources)),
        "target": pad_sequence(targets, batch_first=True),
        "target_lengths": torch.tensor(list(map(len, targets))),
    }


class Signum(torch.optim.Optimizer):
    def __init__(self, weights, lr, momentum):
        super().__init__(weights, {"lr": lr, "momentum": momentum})

    def step(self, closure):
        loss = closure()
        [group] = self.param_groups
        for weight in group["params"]:
            mean = self.state[weight].setdefault("mean", torch.zeros_like(weight))
            weight.data -= group["lr"] * mean.lerp_(weight.grad, 1 - group["momentum"]).sign()
        return loss


class Shrink(lightning.Callback):
    """Shrinks the weights by an amount that depends on the batches that it has counted, and on Lightning's count."""

    def __init__(self, by):
        self.by, self.batches = by, 0

    def on_train_batch_end(self, trainer, module, outputs, batch, batch_idx):
        self.batches += 1
        if self.batches % trainer.accumulate_grad_batches == 0:
            for weight in module.parameters():
                weight.data *= 1 - self.by * (self.batches + batch_idx)

    def state_dict(self):
        return {"batches": self.batches}

    def load_state_dict(self, state):
        self.batches = state["batches"]


class Hoarder(lightning.Callback):
    def state_dict(self):
        return {"generator": random.Random(0)}


class Counting(VerifierModule):
    def scores(self, decoded):
        return super().scores(decoded) | {"examples": len(decoded)}


class Unigrams(lightning.LightningModule):
    def __init__(self, tokenizer):
        super().__init__()
        self.logits = torch.nn.Parameter(torch.zeros(len(tokenizer.vocabulary())))

    def training_step(self, batch):
        return -self.logits.log_softmax(0)[batch["target"]].mean()

    def validation_step(self, examples):
        self.log("valid/peak", self.logits.max(), batch_size=1)

    def configure_optimizers(self):
        return torch.optim.SGD(self.parameters(), 1.0)
