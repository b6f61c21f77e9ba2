"""Time specdec beside transformers and CTranslate2 in one run, and count the outputs that equal the oracle's."""

import argparse
import functools
import importlib.util
import re
from collections.abc import Callable
from typing import Any

import specdec
from benchmarks import peers
from benchmarks.turns import repeat
from benchmarks.workloads import Workload, log, parser_for, print_setting, run
from specdec.errors import SpecDecError
from specdec.evaluation.reports.tables import print_table
from specdec.evaluation.scorer import Scorer

ORACLE = "transformers greedy"


def systems_for(workload: Workload, batch: int, plain: specdec.Decoder) -> dict[str, Callable[[], peers.System]]:
    """How to build each system. Only the models that the chosen ones need are loaded."""
    device, beams = plain.engine.verifier.device, workload.beams
    settings = workload.settings | {"batch_size": batch}
    fewer = "int8" if plain.kernels in ("native", "packed") else "bfloat16"
    theirs = functools.cache(functools.partial(peers.transformers_model, device=device))
    translator = functools.cache(functools.partial(peers.ctranslate2_model, workload.verifier, device))
    decoder = functools.cache(lambda precision: specdec.load(workload.verifier, workload.drafter, precision=precision))

    def transformers(**own: Any) -> peers.System:
        return peers.with_transformers(theirs(workload.verifier), **settings, **own)

    systems: dict[str, Callable[[], peers.System]] = {
        ORACLE: transformers,
        f"transformers beam {beams}": lambda: transformers(num_beams=beams),
    }
    if batch == 1 and workload.drafter != "copy":  # it assists one source at a time
        systems["transformers assisted"] = lambda: transformers(assistant_model=theirs(workload.drafter))
    if importlib.util.find_spec("ctranslate2"):
        systems |= {
            "CTranslate2 float32 greedy": lambda: peers.with_ctranslate2(translator("float32"), plain, **settings),
            f"CTranslate2 float32 beam {beams}": lambda: peers.with_ctranslate2(
                translator("float32"), plain, **settings, num_beams=beams
            ),
        }
        if fewer in peers.ctranslate2_types(device):
            systems[f"CTranslate2 {fewer} greedy"] = lambda: peers.with_ctranslate2(
                translator(fewer), plain, **settings
            )
    else:
        log.warning("CTranslate2 is not installed, so it is left out. The extra `bench` brings it.")
    systems |= {
        "specdec float32 greedy": lambda: peers.ours(plain, **settings),
        f"specdec float32 beam {beams}": lambda: peers.ours(plain, **settings, num_beams=beams),
        "specdec float32 drafted": lambda: peers.ours(decoder("exact"), **settings),
    }
    return systems | {
        f"specdec {fewer} greedy": lambda: peers.ours(decoder(fewer), **settings, block_size=0),
        f"specdec {fewer} drafted": lambda: peers.ours(decoder(fewer), **settings),
    }


def main(workload: Workload, options: argparse.Namespace) -> None:
    plain = specdec.load(workload.verifier)
    sources = workload.sources(plain, options.split, options.limit)
    references = [reference for _, reference in workload.pairs(options.split, options.limit)]
    known = systems_for(workload, options.batch, plain)
    systems = {name: build() for name, build in known.items() if re.search(options.only, name)}
    if not systems:
        raise SpecDecError(f"--only matches none of: {', '.join(known)}.")
    runs = repeat(systems, sources, options.batch, options.repeats)
    oracle = next((name for name in (ORACLE, "specdec float32 greedy") if name in runs), next(iter(runs)))
    assert plain.tokenizer is not None

    rows, scorer = [], Scorer(["bleu"], [[reference] for reference in references])
    for name, own in runs.items():
        # Like against like: the same precision, and greedy or beam search.
        rival = runs.get(
            re.sub("^(transformers|specdec float32)", "CTranslate2 float32", _undrafted(name)).replace(
                "specdec", "CTranslate2"
            )
        )
        alone = runs.get(_undrafted(name)) if _undrafted(name) != name else None
        texts = [plain.tokenizer.decode(ids) for ids in own.outputs]
        rows.append(
            [
                name,
                f"{own.milliseconds:,.1f}",
                own.speed_up(rival) if rival and rival is not own else "",
                own.speed_up(alone) if alone else "",
                str(own.same_as(runs[oracle])),
                str(own.same_as(alone)) if alone else "",
                f"{scorer(texts)['bleu']:.2f}" if any(references) else "",
            ]
        )
    header = ["system", "ms an\nexample", "vs CTranslate2\nof its kind", "vs itself\nundrafted"]
    print_table([*header, "same as\n" + oracle, "same as\nundrafted", "BLEU"], rows)
    print(f"{workload.verifier}, drafted by {workload.drafter}; batch {options.batch}; {options.repeats} runs")
    print_setting(plain, len(sources))


def _undrafted(name: str) -> str:
    return re.sub("(drafted|assisted)$", "greedy", name)


if __name__ == "__main__":
    parser = parser_for(__doc__)
    parser.add_argument("--batch", type=int, default=1)
    parser.add_argument("--repeats", type=int, default=1)
    parser.add_argument("--only", default="", help="a regular expression that the systems' names must match")
    run(main, parser)
