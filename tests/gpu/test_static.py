"""The GPU path, as far as a CPU can run it: padded steps at fixed addresses, and rounds that read back once."""

import copy

import pytest
import torch
from torch._subclasses.fake_tensor import FakeTensorMode

from specdec.decoding.drafters.copy import CopyDrafter
from specdec.models.backends.cuda_graphs import GraphedStack
from specdec.models.backends.selection import for_inference, graphed
from specdec.models.kv_cache import bucket
from specdec.models.stack import Inputs
from tests import tiny

CPU = torch.device("cpu")
SHAPES = {
    "sinusoidal": {},
    "t5": {"positions": "relative", "rms_norm": True, "pre_norm": True, "gated": True, "bias": False},
}
BANS = {"no_repeat_ngram_size": 2, "repetition_penalty": 1.3, "min_new_tokens": 4}


class Recorder:
    """Stands in for CUDA's capture. Like a graph, a replay sees only the tensors that the step was captured with."""

    def __init__(self):
        self.captures = self.replays = 0

    def __call__(self, step):
        self.captures += 1

        def replay():
            self.replays += 1
            return step()

        return replay


def static_engine(verifier, kind, capture=None):
    def ready(network):
        return graphed(network.requires_grad_(False), capture or Recorder())

    verifier = copy.deepcopy(verifier)
    drafter = None if kind == "none" else tiny.drafter(kind, verifier, ready)
    return tiny.engine(ready(verifier), drafter)


def on_device(engine, sources, **settings):
    with tiny.on_device():
        return tiny.decode(engine, sources, **settings)


def test_the_ladder_wastes_at_most_a_third():
    assert sorted({bucket(size) for size in range(1, 25)}) == [1, 2, 3, 4, 6, 8, 12, 16, 24]
    assert all(size <= bucket(size) <= 1.5 * size for size in range(1, 2000))


@pytest.mark.parametrize("kind", tiny.DRAFTERS)
@pytest.mark.parametrize("shape", SHAPES)
def test_static_steps_write_what_dynamic_ones_do(shape, kind):
    verifier, sources = tiny.network(**SHAPES[shape]), tiny.sources(7)
    dynamic = tiny.engine(verifier, tiny.drafter(kind, verifier))
    static = static_engine(verifier, kind)
    for settings in ({"block_size": 3, "batch_size": 5}, {"block_size": 4, "beta": 6, "tau": 3.0, **BANS}):
        ours = on_device(static, sources, max_new_tokens=14, **settings)
        theirs = tiny.decode(dynamic, sources, max_new_tokens=14, **settings)
        assert [(r.tokens, r.history, r.relaxed) for r in ours] == [(r.tokens, r.history, r.relaxed) for r in theirs]
    assert [r.tokens for r in on_device(static, sources, max_new_tokens=14)] == tiny.tokens(
        dynamic, sources, max_new_tokens=14
    )
    assert static.verifier.decoder.capture.replays > 10


@pytest.mark.parametrize("batch_size", [1, 3, 5])
def test_beam_search_runs_on_static_steps(batch_size):
    verifier, settings = tiny.network(), {"num_beams": 3, "max_new_tokens": 9, "batch_size": batch_size}
    expected = tiny.tokens(tiny.engine(verifier), tiny.sources(5), **settings)
    assert tiny.tokens(static_engine(verifier, "none"), tiny.sources(5), **settings) == expected


def test_an_output_may_outgrow_its_first_graph():
    verifier = tiny.network(max_positions=200)
    settings = {"min_new_tokens": 140, "max_new_tokens": 140, "block_size": 4}
    expected = tiny.tokens(tiny.engine(verifier, CopyDrafter()), tiny.sources(2), **settings)
    assert tiny.tokens(static_engine(verifier, "copy"), tiny.sources(2), **settings) == expected


def test_a_second_call_finds_its_graphs_again():
    capture = Recorder()
    engine = static_engine(tiny.network(), "autoregressive", capture)
    tiny.decode(engine, tiny.sources(3), block_size=3, max_new_tokens=12)
    captured = capture.captures
    tiny.decode(engine, tiny.sources(3), block_size=3, max_new_tokens=12)
    assert capture.captures == captured


def test_caches_in_use_are_never_shared_and_spare_ones_are_let_go():
    network = graphed(tiny.network(), Recorder())
    held = [network.new_cache(2, 10) for _ in range(40)]
    assert len({cache.states.data_ptr() for cache in held}) == 40
    del held
    network.new_cache(3, 10)
    assert len(network.decoder._pooled) < 20


@pytest.mark.parametrize("settings", [{}, BANS, {"beta": 3}, {"do_sample": True, "temperature": 0.7, "top_k": 9}])
@pytest.mark.parametrize("kind", ["none", *tiny.DRAFTERS])
def test_a_round_reads_from_the_device_once(kind, settings, monkeypatch):
    if kind == "none" and "beta" in settings:
        pytest.skip("there is no draft to relax the rule for")
    engine, reads = static_engine(tiny.network(), kind), []
    engine.calibrate()
    for name in ("tolist", "item", "__bool__", "__int__", "__float__", "__index__", "nonzero", "cpu"):
        read = getattr(torch.Tensor, name)
        monkeypatch.setattr(torch.Tensor, name, lambda *given, read=read: reads.append(read) or read(*given))
    resolved = engine.settings({"max_new_tokens": 10, "batch_size": 2} | settings)
    engine.add(*engine.requests(tiny.sources(3), resolved))
    with tiny.on_device():
        rounds = sum(1 for _ in iter(engine.step, []))
    assert len(reads) == rounds > 3


def step_inputs(stack):
    shape = stack.architecture
    past, memory = (torch.randn(stack.depth, 2, 2, shape.heads, keys, shape.head_size) for keys in (16, 8))
    starts, lengths, source_lengths = torch.tensor([[3, 0], [4, 2], [8, 5]])
    inputs = Inputs(
        torch.randn(2, 4, shape.width), lengths=lengths, source_lengths=source_lengths, cross_kv_cache=memory
    )
    return inputs._replace(starts=starts, kv_cache=past) if stack.causal else inputs


@pytest.mark.parametrize("options", [*SHAPES.values(), {"block_size": 3}])
@torch.no_grad()
def test_a_step_reads_no_value_back(options):
    stack = tiny.network(**options).decoder
    with FakeTensorMode(allow_non_fake_inputs=True):  # a fake tensor has no values, and raises if asked for one
        assert stack.run(step_inputs(stack)).shape == (2, 4, 20)
    inputs = step_inputs(stack)
    torch.testing.assert_close(torch.compile(stack.run, fullgraph=True, backend="eager")(inputs), stack.run(inputs))


def frozen(step):
    output = step()
    return lambda: output


def failing(step):
    raise RuntimeError("operation not permitted when stream is capturing")


@pytest.mark.parametrize(("capture", "reason"), [(frozen, "differs from the eager"), (failing, "not permitted")])
def test_the_eager_step_takes_over_with_a_warning(capture, reason, caplog):
    verifier = tiny.network()
    engine = static_engine(verifier, "none", capture)
    assert reason in caplog.text
    assert isinstance(engine.verifier.decoder, GraphedStack) and not engine.verifier.decoder.working
    assert tiny.tokens(engine, tiny.sources(3)) == tiny.tokens(tiny.engine(verifier), tiny.sources(3))


@pytest.mark.parametrize("on_device", [False, True])
@pytest.mark.parametrize("kind", tiny.DRAFTERS)
def test_decoding_makes_no_tensor_on_the_default_device(kind, on_device):
    verifier = tiny.network(**SHAPES["t5"])
    engine = static_engine(verifier, kind) if on_device else tiny.engine(verifier, tiny.drafter(kind, verifier))
    for settings in ({}, {"beta": 2}, {"num_beams": 2}, {"do_sample": True, "seed": 1, "top_p": 0.9}):
        settings |= {"max_new_tokens": 7, "batch_size": 2, **BANS}
        with tiny.on_device(on_device):
            with torch.device("meta"):
                outputs = tiny.tokens(engine, tiny.sources(3), **settings)
            assert outputs == tiny.tokens(engine, tiny.sources(3), **settings)


@torch.no_grad()
def test_float16_survives_activations_that_would_overflow_it():
    network, source = tiny.network(**SHAPES["t5"]), tiny.sources(1)[0]
    for layer in (*network.encoder.layers, *network.decoder.layers):
        layer.feed_forward.output.weight.mul_(1e5)
    expected = tiny.naive_scores(network, source, [5, 6])
    assert not tiny.naive_scores(tiny.cast(copy.deepcopy(network), torch.float16), source, [5, 6]).isfinite().all()
    guarded = for_inference(network, CPU, "float16", "plain")
    torch.testing.assert_close(tiny.naive_scores(guarded, source, [5, 6]), expected, atol=0.05, rtol=0)
