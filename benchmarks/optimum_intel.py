"""OpenVINO through optimum-intel, which pins another `transformers` and so has an interpreter of its own."""

import subprocess
import sys
from pathlib import Path
from typing import Any

import torch

from benchmarks.generating import with_transformers
from benchmarks.processes import Described
from specdec.errors import SpecDecError

_PACKAGES = ("openvino", "optimum-intel", "nncf", "transformers")
_EXACT = {"INFERENCE_PRECISION_HINT": "f32", "KV_CACHE_PRECISION": "f32"}  # it may otherwise use bfloat16 and 8 bits


def versions(python: str) -> str | None:
    """Of the packages in that interpreter's environment, if it exists and has them."""
    program = f"from importlib.metadata import version; print(', '.join(f'{{p}} {{version(p)}}' for p in {_PACKAGES}))"
    try:
        return subprocess.run([python, "-c", program], capture_output=True, text=True, check=True).stdout.strip()
    except (OSError, subprocess.CalledProcessError):
        return None


def export(python: str, model: Path, weights: str, folder: Path) -> None:
    command = [python, "-m", "optimum.commands.optimum_cli", "export", "openvino", "--model", str(model)]
    command += ["--task", "text2text-generation-with-past", "--weight-format", weights, "--disable-convert-tokenizer"]
    done = subprocess.run([*command, str(folder)], stdout=subprocess.PIPE, stderr=subprocess.STDOUT, text=True)
    if done.returncode:
        sys.stderr.write(done.stdout)
        raise SpecDecError(f"optimum-intel could not export {model}. Leave openvino out of --systems.")


def load(folder: str, exact: bool, threads: int, **settings: Any) -> Described:
    """Under int8 it keeps its defaults, which quantise activations and the KV cache wherever it finds that faster."""
    import transformers
    from optimum.intel import OVModelForSeq2SeqLM

    transformers.logging.set_verbosity_error()
    torch.set_num_threads(1)  # PyTorch only picks tokens here, and a pool of its threads would spin beside OpenVINO's
    config = {"PERFORMANCE_HINT": "LATENCY", "INFERENCE_NUM_THREADS": threads} | (_EXACT if exact else {})
    model = OVModelForSeq2SeqLM.from_pretrained(folder, ov_config=config)
    chosen = model.encoder.request.get_property
    arithmetic = chosen("INFERENCE_PRECISION_HINT").get_type_name()
    return Described(with_transformers(model, **settings), f"{arithmetic}, {chosen('INFERENCE_NUM_THREADS')} threads")
