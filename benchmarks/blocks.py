"""Hold block_size="auto" against fixed blocks and against plain decoding, at any batch sizes."""

import argparse
import dataclasses

import specdec
from benchmarks import peers
from benchmarks.turns import repeat
from benchmarks.workloads import Workload, parser_for, print_setting, run
from specdec.decoding.drafters.autoregressive import AutoregressiveDrafter
from specdec.decoding.engine import Engine
from specdec.evaluation.reports.tables import print_table


def make_useless(engine: Engine) -> None:
    """Shift the drafter's scores to other tokens: it stays as costly and as confident, and is never right."""
    assert isinstance(engine.drafter, AutoregressiveDrafter) and engine.drafter.native, "--useless needs a small model"
    output = engine.drafter.network.output.matrix
    panels = output.weights.view(output.padded // 32, -1)  # 32 outputs are whole panels in every build
    panels.copy_(panels.roll(31, 0))
    if output.scales is not None:
        output.scales.copy_(output.scales.roll(31 * 32))


def main(workload: Workload, options: argparse.Namespace) -> None:
    models = {"verifier": options.verifier, "drafter": options.drafter}
    workload = dataclasses.replace(workload, **{role: name for role, name in models.items() if name})
    decoder = specdec.load(workload.verifier, workload.drafter)
    if options.useless:
        make_useless(decoder.engine)
    rows = []
    for batch in options.batches:
        sources = workload.sources(decoder, options.split, max(options.limit or workload.examples, 2 * batch))
        systems = {
            str(size): peers.ours(decoder, block_size=size, batch_size=batch, **workload.settings)
            for size in (0, "auto", *options.sizes)
        }
        runs = repeat(systems, sources, batch, options.repeats)
        best = min((name for name in runs if name != "auto"), key=lambda name: runs[name].milliseconds)
        cells = [f"{own.milliseconds:,.1f}" for own in runs.values()]
        rows.append([str(batch), *cells, runs["auto"].speed_up(runs["0"]), runs["auto"].speed_up(runs[best])])
    print_table(["batch", "plain, ms", "auto", *map(str, options.sizes), "auto vs plain", "auto vs best fixed"], rows)
    print(f"{workload.verifier}, drafted by {workload.drafter}{' made useless' * options.useless}")
    print_setting(decoder, len(sources))


if __name__ == "__main__":
    parser = parser_for(__doc__)
    parser.add_argument("--verifier", help="in place of the workload's")
    parser.add_argument("--drafter", help="in place of the workload's")
    parser.add_argument("--useless", action="store_true", help="spoil the drafter's guesses")
    parser.add_argument("--batches", type=int, nargs="+", default=[1])
    parser.add_argument("--sizes", type=int, nargs="*", default=[2, 3, 4, 5, 7, 10], help="the fixed blocks")
    parser.add_argument("--repeats", type=int, default=3)
    run(main, parser)
