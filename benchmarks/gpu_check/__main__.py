"""The command: it runs each part in a process of its own, and keeps gpu_check.json up to date."""

import argparse
import json
import multiprocessing
import sys
import time
from pathlib import Path
from typing import Any

from benchmarks import gpu_check
from benchmarks.gpu_check.parts import PARTS, run_part
from specdec.errors import SpecDecError
from specdec.storage.files import write_text

_GRACE = 10  # seconds before its limit at which a part starts nothing new


def supervise(context: Any, name: str, options: argparse.Namespace, seconds: float) -> dict[str, Any]:
    """Run a part. Its rows come through a pipe as it goes, so a crash or a hang loses none that it had finished."""
    ours, theirs = context.Pipe(duplex=False)
    begun, log = time.time(), options.out / f"{name}.log"
    arguments = (name, options.device, options.tiny, begun + seconds - _GRACE, log, theirs)
    process = context.Process(target=run_part, args=arguments)
    process.start()
    theirs.close()
    rows, error = [], None
    try:
        while ours.poll(max(0, begun + seconds - time.time())):
            rows.append(ours.recv())
            print(f"  {line(rows[-1])}", flush=True)
        error = f"It was stopped at its limit of {seconds:.0f} s."
    except EOFError:
        process.join(_GRACE / 2)
        if process.exitcode != 0:
            error = f"It ended with status {process.exitcode}."
    finally:
        process.kill()
        process.join()
    if error:
        said = log.read_text(encoding="utf-8", errors="replace").strip() if log.exists() else ""
        error += f" The last line of {log} is: {said.splitlines()[-1]}" if said else ""
    passed = not error and all(row.get("passed") is not False for row in rows)
    return {"passed": passed, "error": error, "seconds": round(time.time() - begun, 1), "rows": rows}


def line(row: dict[str, Any]) -> str:
    mark = "skip" if "skipped" in row else {True: "ok", False: "FAIL", None: ""}[row.get("passed")]
    figures = {key: value for key, value in row.items() if key not in ("name", "passed") and value is not None}
    shown = (f"{key} {value:.4g}" if isinstance(value, float) else f"{key} {value}" for key, value in figures.items())
    return f"{mark:4} {row['name']}: {', '.join(shown)}"


def main(options: argparse.Namespace) -> int:
    names = [name for name in PARTS if name == "machine" or name in options.parts]
    # A fork would save each part its imports, but CUDA does not survive one.
    context = multiprocessing.get_context("forkserver" if options.device == "cpu" else "spawn")
    context.set_forkserver_preload([f"{gpu_check.__name__}.learning", "torch._dynamo"])
    report: dict[str, Any] = {"device": options.device, "tiny": options.tiny, "finished": False, "passed": None}
    report["parts"], file = {}, options.out / "gpu_check.json"
    write_text(file, json.dumps(report))

    limit = time.time()
    for name in names:
        print(name, flush=True)
        limit += PARTS[name].seconds * options.patience  # so what one part leaves over goes to the next
        result = report["parts"][name] = supervise(context, name, options, limit - time.time())
        if result["error"]:
            print(f"  FAIL {result['error']}", flush=True)
        write_text(file, json.dumps(report, indent=1))
        if name == "machine" and not result["passed"]:
            break

    failed = [name for name, result in report["parts"].items() if not result["passed"]]
    skipped = sum("skipped" in row for result in report["parts"].values() for row in result["rows"])
    write_text(file, json.dumps(report | {"finished": True, "passed": not failed, "skipped": skipped}, indent=1))
    print(f"Failed: {', '.join(failed)}." if failed else "No check failed.", f"{skipped} skipped. See {file}")
    return bool(failed)


if __name__ == "__main__":
    parser = argparse.ArgumentParser("python -m benchmarks.gpu_check", description=gpu_check.__doc__)
    parser.add_argument("--out", type=Path, required=True, help="the folder for gpu_check.json and the parts' logs")
    parser.add_argument("--device", default="cuda", help="cuda, cuda:N or cpu")
    parser.add_argument("--tiny", action="store_true", help="tiny models and few calls, as a CPU needs")
    parser.add_argument("--parts", nargs="+", choices=list(PARTS), default=list(PARTS), help="run only these")
    parser.add_argument("--patience", type=float, default=1, help="multiplies every time limit, for a slow card")
    given = parser.parse_args()
    if not 0 < given.patience <= 1000:
        parser.error("--patience must be above 0, and at most 1000")
    try:
        sys.exit(main(given))
    except SpecDecError as error:
        sys.exit(str(error))
