"""Systems that take turns, each in a process of its own, since thread pools that share one slow each other.

A process may have another interpreter, so nothing that this file imports needs more than the standard library.
"""

import os
import pickle
import resource
import signal
import subprocess
import sys
import time
from collections.abc import Callable, Iterator, Mapping, Sequence
from contextlib import ExitStack, contextmanager, suppress
from dataclasses import dataclass, field
from pathlib import Path
from typing import Any, NamedTuple

from specdec.console import progress
from specdec.errors import SpecDecError

ROOT = Path(__file__).resolve().parents[1]


@dataclass(frozen=True)
class Recipe:
    """How to start a system. `build` is pickled, so it has to come from a module other than `__main__`."""

    build: Callable[[], Callable[[Any], Any]]
    python: str = sys.executable
    variables: Mapping[str, str] = field(default_factory=dict)  # of this process alone


@dataclass(frozen=True)
class Described:
    """A system, and what its own process says of the way in which it runs."""

    system: Callable[[Any], Any]
    about: str

    def __call__(self, job: Any) -> Any:
        return self.system(job)


class Turn(NamedTuple):
    output: Any
    seconds: float
    cpu_seconds: float
    peak_mib: float  # of its process so far


class Record(NamedTuple):
    about: str
    turns: list[Turn]


def take_turns_apart(recipes: Mapping[str, Recipe], jobs: Sequence[Any]) -> dict[str, Record]:
    """Build the systems one by one, then give each job to all of them, so that a slow spell falls on all alike."""
    with ExitStack() as stack:
        asks = {name: stack.enter_context(_process(name, recipe)) for name, recipe in recipes.items()}
        records = {name: Record(asks[name](recipe.build), []) for name, recipe in recipes.items()}
        with progress("Turns", len(jobs)) as advance:
            for job in jobs:
                for name, ask in asks.items():
                    records[name].turns.append(Turn(*ask(job)))
                advance(1)
    return records


@contextmanager
def _process(name: str, recipe: Recipe) -> Iterator[Callable[[Any], Any]]:
    """Yield a function that sends the process a message and returns its answer.

    Between messages the process is stopped, so its threads cannot spin while another system is timed. Its process
    group is its own, so that the kernel hangs it up if this one is killed.
    """
    path = os.pathsep.join(filter(None, [str(ROOT), os.environ.get("PYTHONPATH")]))
    command, variables = [recipe.python, "-m", __name__], {**os.environ, "PYTHONPATH": path, **recipe.variables}
    child = subprocess.Popen(command, env=variables, stdin=subprocess.PIPE, stdout=subprocess.PIPE, process_group=0)

    def ask(message: Any) -> Any:
        assert child.stdin and child.stdout
        child.send_signal(signal.SIGCONT)
        try:
            pickle.dump(message, child.stdin)
            child.stdin.flush()
            return pickle.load(child.stdout)
        except (EOFError, BrokenPipeError) as error:
            raise SpecDecError(f"The process of {name} ended with status {child.wait()}.") from error
        finally:
            child.send_signal(signal.SIGSTOP)

    try:
        yield ask
    finally:
        child.kill()
        with suppress(BrokenPipeError):
            child.communicate()


def _serve() -> None:
    """Answer a recipe's `build` with the system's description, and then each job with the fields of a `Turn`."""
    messages, answers = os.fdopen(0, "rb"), os.fdopen(os.dup(1), "wb")
    os.dup2(2, 1)  # whatever a library prints stays out of the answers

    def answer(message: Any) -> None:
        pickle.dump(message, answers)
        answers.flush()

    system = pickle.load(messages)()
    answer(getattr(system, "about", ""))
    while messages.peek():
        job = pickle.load(messages)
        begun, cpu = time.perf_counter(), time.process_time()
        output = system(job)
        spent = time.perf_counter() - begun, time.process_time() - cpu
        answer((output, *spent, resource.getrusage(resource.RUSAGE_SELF).ru_maxrss / 1024))


if __name__ == "__main__":
    try:
        _serve()
    except SpecDecError as failure:
        sys.exit(str(failure))
