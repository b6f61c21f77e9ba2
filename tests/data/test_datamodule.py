import json
from types import SimpleNamespace

import hydra
import lightning
import pytest
import torch

from specdec.cli import CONF
from specdec.data.corpora.standard import published
from specdec.data.datamodule import WMT, CnnDailyMail, Example, XSum
from specdec.data.tokenizers import EOS
from specdec.errors import SpecDecError
from tests.data import writers
from tests.data.writers import PAIRS

MODULES = {
    "wmt14_ende": WMT(),
    "wmt14_deen": WMT("de", "en"),
    "wmt16_enro": WMT("en", "ro"),
    "wmt16_roen": WMT("ro", "en"),
    "cnndm": CnnDailyMail(),
    "xsum": XSum(),
}


@pytest.mark.parametrize("name", MODULES)
def test_a_module_is_its_data_config_and_every_split_can_be_downloaded(name):
    with hydra.initialize_config_dir(str(CONF), version_base="1.3"):
        data = hydra.compose("config", [f"data={name}"]).data
    module = MODULES[name]
    assert module.splits == {key: data[key] for key in module.splits}
    assert module.sides == (data.source, data.target)
    assert all(getattr(module, key) == data[key] for key in ("vocab_size", "max_length", "truncate", "batch_tokens"))
    assert all(published(split, module.sides) for split in module.splits.values())


class Recorder(lightning.LightningModule):
    def __init__(self):
        super().__init__()
        self.weight, self.seen = torch.nn.Parameter(torch.ones(())), {"train": [], "valid": [], "test": []}

    def training_step(self, batch, _):
        self.seen["train"] += batch["source_lengths"]
        return self.weight**2

    def validation_step(self, batch, _):
        self.seen["valid"] += batch

    def test_step(self, batch, _):
        self.seen["test"] += batch

    def configure_optimizers(self):
        return torch.optim.SGD(self.parameters(), 0.1)


@pytest.mark.filterwarnings("ignore")
def test_lightning_trains_on_cut_articles_and_tests_on_every_example(tmp_path):
    pairs = [(" ".join([en] * 20), de) for en, de in PAIRS] + [("No summary.", "")]
    (tmp_path / "xsum").mkdir()
    for name in ("train", "validation", "test"):
        records = (json.dumps({"document": document, "summary": summary}) for document, summary in pairs)
        writers.save(tmp_path / "xsum" / f"{name}.jsonl", writers.lines(records))
    data, module = XSum(root=tmp_path, vocab_size=100, max_length=60), Recorder()
    options = {"val_check_interval": 2, "check_val_every_n_epoch": None, "accelerator": "cpu"}
    trainer = lightning.Trainer(max_steps=2, barebones=True, **options)
    trainer.fit(module, data)
    trainer.test(module, data)
    assert module.seen["train"] == [60] * 8
    assert module.seen["valid"] == module.seen["test"]
    assert [reference for _, reference in module.seen["test"]] == [summary for _, summary in pairs]
    assert all(len(source) <= 60 and source[-1] == EOS for source, _ in module.seen["test"])


@pytest.mark.parametrize("count", [1, 7, 1030])
def test_ranks_share_the_validation_set_without_repeats_in_equally_many_batches(count):
    examples, shares = [Example([number], "") for number in range(count)], []
    for rank in range(3):
        data = WMT()
        data.valid = examples
        data.trainer = SimpleNamespace(global_rank=rank, world_size=3)
        shares.append(list(data.val_dataloader()))
    assert len(set(map(len, shares))) == 1
    assert sorted(example for share in shares for batch in share for example in batch) == examples


def test_an_unknown_direction_is_refused():
    with pytest.raises(SpecDecError, match="Unknown direction 'en-fr'"):
        WMT("en", "fr")
