import json

import hydra
import pytest
from omegaconf import OmegaConf

from specdec.cli import CONF
from specdec.models.architecture import Architecture
from tests.runs import refusal, run

CORPORA = {  # the two sides, and the folder
    "wmt14_ende": ("en", "de", "wmt14-en-de"),
    "wmt14_deen": ("de", "en", "wmt14-en-de"),
    "wmt16_enro": ("en", "ro", "wmt16-en-ro"),
    "wmt16_roen": ("ro", "en", "wmt16-en-ro"),
    "cnndm": ("article", "highlights", "cnndm"),
    "xsum": ("document", "summary", "xsum"),
}
STAGES = ("verifier", "drafter", "eval")


def compose(experiment):
    with hydra.initialize_config_dir(str(CONF), version_base="1.3"):
        return OmegaConf.to_object(hydra.compose("config", [f"experiment={experiment}"]))


@pytest.mark.parametrize("corpus", CORPORA)
def test_each_stage_reads_its_corpus_and_the_models_of_the_stages_before(corpus):
    verifier, drafter, evaluation = stages = [compose(f"{corpus}_{stage}") for stage in STAGES]
    for stage, config in zip(STAGES, stages, strict=True):
        assert config.output_dir == f"outputs/{corpus}_{stage}"
        assert (config.data.source, config.data.target, config.data.test.split("/")[0]) == CORPORA[corpus]
    assert [config.task for config in stages] == ["train", "train", "evaluate"]
    assert drafter.verifier.path == evaluation.verifier.path == f"{verifier.output_dir}/model"
    assert evaluation.drafter.path == f"{drafter.output_dir}/model"
    assert (verifier.model["block_size"], drafter.model["block_size"], evaluation.decoding["block_size"]) == (
        None,
        25,
        25,
    )
    assert verifier.evaluation.metric == evaluation.evaluation.metric == ("bleu" if "wmt" in corpus else "rouge")
    assert verifier.validation.num_beams == evaluation.evaluation.num_beams
    assert drafter.data.max_length <= Architecture.from_options({**drafter.model, "vocab_size": 9}).max_positions


@pytest.mark.parametrize(
    ("corpora", "paper"),
    [
        (("wmt14_ende", "wmt14_deen"), (5e-4, 10_000, 300_000, 128 * 1024, 0.1)),
        (("wmt16_enro", "wmt16_roen"), (1e-3, 4000, 50_000, 64 * 1024, 0.2)),
    ],
)
def test_the_drafters_have_the_papers_hyperparameters(corpora, paper):
    for config in (compose(f"{corpus}_drafter") for corpus in corpora):
        adam, steps = config.optimisation, config.trainer["max_steps"]
        dropout = Architecture.from_options({**config.model, "vocab_size": 9}).dropout
        assert (adam.learning_rate, adam.warmup_steps, steps, adam.tokens_per_update, dropout) == paper
        assert (adam.betas, adam.epsilon, adam.weight_decay, adam.label_smoothing) == ([0.9, 0.999], 1e-6, 0.01, 0.1)
        assert (config.trainer["gradient_clip_val"], config.masking.glance_start, config.masking.glance_end) == (
            5,
            0.5,
            0.3,
        )


@pytest.mark.parametrize(("corpus", "score"), [("wmt14_ende", "bleu"), ("cnndm", "rouge1")])
def test_a_recipe_runs_shrunk_and_offline(tmp_path, corpus, score):
    # An empty data.root: nothing can be read from it, and nothing may be downloaded into it.
    (tmp_path / "root").mkdir()
    for stage in STAGES:
        run(tmp_path, f"experiment={corpus}_{stage}", "debug=smoke", "data.root=root")
    systems = json.loads((tmp_path / f"outputs/smoke/{corpus}_eval/report.json").read_text())["systems"]
    assert systems["specdec"]["same_as_greedy"] == 1 and score in systems["beam"]
    assert [path.name for path in (tmp_path / "outputs").iterdir()] == ["smoke"]


@pytest.mark.parametrize("overlay", [(), ("debug=smoke",)])
def test_a_missing_verifier_gets_the_command_that_trains_it(tmp_path, overlay):
    command = " ".join(("experiment=xsum_verifier", *overlay))
    message = refusal(tmp_path, "experiment=xsum_drafter", *overlay)
    assert f"{command}`" in message
    assert overlay or ("`make xsum`" in message and "`make xsum ARGS=debug=smoke`" in message)
    assert not list(tmp_path.iterdir())
