"""Compiling the kernels for this processor, once, into the cache."""

import ctypes
import functools
import os
import platform
import shlex
import subprocess
from pathlib import Path

import torch

from specdec.errors import SpecDecError
from specdec.models.devices import processor_has
from specdec.storage.cache import cached

_SOURCES = Path(__file__).parent
_AVX2 = ("-mavx2", "-mfma", "-mf16c")
_AVX512 = (*_AVX2, "-mavx512f", "-mavx512bw", "-mavx512dq", "-mavx512vl")


class UnavailableError(Exception):
    """The kernels cannot run here. The message says why."""


def library() -> ctypes.CDLL:
    result = _build(os.environ.get("CC") or "cc", instruction_flags())
    if isinstance(result, str):
        raise UnavailableError(result)
    return result


def instruction_flags() -> tuple[str, ...]:
    """The widest instructions that PyTorch would use, so that ATEN_CPU_CAPABILITY steers both."""
    capability = torch.backends.cpu.get_cpu_capability()
    vnni = processor_has("avx512_vnni")
    return {"AVX2": _AVX2, "AVX512": (*_AVX512, "-mavx512vnni") if vnni else _AVX512}.get(capability, ())


@functools.cache
def _build(compiler: str, instructions: tuple[str, ...]) -> ctypes.CDLL | str:
    """The library, or why there is none. A failure is remembered too, and costs its time once."""
    if platform.system() != "Linux" or not instructions:
        return "they need Linux and an x86 processor with AVX2"
    # With GCC, OpenMP resolves to the runtime that PyTorch has loaded, so the two share one pool of threads.
    command = [*shlex.split(compiler), "-O2", "-std=gnu11", "-shared", "-fPIC", "-fopenmp", "-fno-strict-aliasing"]
    command += ["-ffp-contract=off", *instructions]

    def compile_into(folder: Path) -> None:
        files = [str(_SOURCES / "kernels.c"), "-o", str(folder / "kernels.so"), "-lm"]
        try:
            subprocess.run([*command, *files], check=True, capture_output=True, text=True)
        except OSError as error:
            raise UnavailableError(f"there is no C compiler ({compiler})") from error
        except subprocess.CalledProcessError as error:
            reason = next((line for line in error.stderr.splitlines() if "error" in line), error.stderr.strip())
            raise UnavailableError(f"{compiler} could not compile them ({reason[:500]})") from error

    try:
        ingredients = {"command": command, "libc": platform.libc_ver(), "sources": sorted(_SOURCES.glob("*.[ch]"))}
        kernels = ctypes.CDLL(str(cached("kernels", ingredients, compile_into) / "kernels.so"))
    except (UnavailableError, SpecDecError, OSError) as error:
        return str(error)
    pointer, integer = ctypes.c_void_p, ctypes.c_int64
    kernels.specdec_linear.argtypes = [pointer, pointer, integer, pointer, integer]
    kernels.specdec_stack.argtypes = [pointer, pointer]
    return kernels
