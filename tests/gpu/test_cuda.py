"""What only a GPU can show. `make test-gpu` runs these, and fails where there is none."""

import copy
import os
import warnings

import pytest
import torch

import specdec
from specdec.models.backends.selection import for_inference
from tests import tiny

pytestmark = pytest.mark.skipif(
    not (torch.cuda.is_available() or os.environ.get("SPECDEC_REQUIRE_GPU")), reason="there is no CUDA device"
)
CUDA = torch.device("cuda")


def captured(verifier, kind):
    def ready(network):
        return for_inference(network, CUDA, "exact", "graphs")

    verifier = copy.deepcopy(verifier)
    drafter = tiny.drafter(kind, verifier, ready)
    return tiny.engine(ready(verifier), drafter)


@pytest.mark.parametrize("kind", tiny.DRAFTERS)
def test_graphs_write_the_greedy_output(kind):
    verifier, sources = tiny.network(), tiny.sources(9)
    engine = captured(verifier, kind)
    for settings in ({"block_size": 3, "batch_size": 1}, {"batch_size": 5}):
        for source, output in zip(sources, tiny.tokens(engine, sources, max_new_tokens=20, **settings), strict=True):
            tiny.assert_greedy(verifier, source, output, tiny.naive_greedy(verifier, source, 20))
    assert engine.verifier.graphs.working


def test_the_host_waits_once_a_round():
    engine, settings = captured(tiny.network(), "autoregressive"), {"block_size": 3, "no_repeat_ngram_size": 2}
    tiny.decode(engine, tiny.sources(1), **settings)  # captures the graphs
    torch.cuda.set_sync_debug_mode("warn")
    try:
        with warnings.catch_warnings(record=True, action="always") as waits:
            [row] = tiny.decode(engine, tiny.sources(1), **settings)
    finally:
        torch.cuda.set_sync_debug_mode("default")
    assert sum("synchroniz" in str(wait.message) for wait in waits) == row.rounds


@pytest.mark.parametrize("precision", ["exact", "float16", "bfloat16"])
def test_t5_translates_in_every_precision(precision):
    decoder = specdec.load("google-t5/t5-small", "google-t5/t5-small", device="cuda", precision=precision)
    [result] = decoder.generate(["translate English to German: The house is wonderful."])
    assert (result.text, decoder.kernels) == ("Das Haus ist wunderbar.", "graphs")
    assert decoder.engine.verifier.graphs.working
