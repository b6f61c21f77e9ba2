"""The commands that made the stored samples. `python -m tests.promises.samples FOLDER` makes a new set.

A release that changes a format adds a set, and leaves the older ones as they are.
"""

import gzip
import itertools
import json
import os
import shutil
import sys
import tempfile
from contextlib import chdir
from functools import partial
from pathlib import Path
from unittest.mock import patch

import sentencepiece

import specdec
from specdec.data import download, prepared
from specdec.data.corpus import find_split
from specdec.data.resumable import ResumableOutput
from specdec.models import hub
from specdec.storage.records import write_record
from specdec.tasks import distill, generate
from specdec.training.resuming import SafeCheckpointIO
from tests.runs import refusal, run

SETS = sorted((Path(__file__).parent / "stored").glob("*"))
WORDS = {"one": "eins", "two": "zwei", "red": "rot", "dog": "hund"}
SOURCES = ["one red dog", "dog two", "two one red"]

_CORPUS = ["data.root=corpus", "data.train=text", "data.valid=text", "data.test=text", "data.limit=3"]
_SIZES = {"width": 8, "heads": 2, "feed_forward": 8, "encoder_layers": 1, "decoder_layers": 1, "max_positions": 16}
_TRAIN = [*_CORPUS, "task=train", "data.dictionary=dict.txt", "data.max_length=8", "data.batch_tokens=64", "threads=1"]
_TRAIN += [f"model.{key}={value}" for key, value in (_SIZES | {"dropout": 0.0, "embedding_dropout": 0.0}).items()]
_TRAIN += ["optimisation.learning_rate=2e-2", "optimisation.warmup_steps=20", "optimisation.epsilon=1e-4"]
_TRAIN += ["trainer.max_steps=400", "checkpoint_every=398", "trainer.precision=32", "validation.samples=1"]
_PAIR = ["verifier.path=verifier/model", "drafter.path=drafter/model", "decoding.max_new_tokens=6"]
_MEASURE = [*_CORPUS, *_PAIR, "evaluation.systems=[specdec]", "output_dir=reports"]

# The checkpoint of each is from two updates before its end.
TRAINING = {
    "verifier": [*_TRAIN, "output_dir=verifier"],
    "drafter": [*_TRAIN, _PAIR[0], "model.block_size=3", "optimisation.optimiser=muon", "output_dir=drafter"],
    "adapted": [
        *("experiment=adapt", _PAIR[0], "input=corpus/text.en", "threads=1", "trainer.precision=32"),
        *("adapt.width=8", "adapt.heads=2", "adapt.feed_forward=8", "adapt.layers=1", "adapt.block_size=2"),
        *("adapt.recombined=0", "trainer.max_steps=400", "checkpoint_every=398", "output_dir=adapted"),
    ],
}
REPORTS = {
    "report.json": [*_MEASURE, "task=evaluate"],
    "tune.json": [*_MEASURE, "task=tune", "tuning.betas=[2]", "tuning.taus=[1]", "tuning.block_sizes=[2]"],
    **{
        f"{kind}.json": [
            *(*_MEASURE, "task=analyse", f"analysis.kind={kind}"),
            *("analysis.betas=[2]", "analysis.taus=[1]", "analysis.batch_sizes=[1]"),
        ]
        for kind in ("tradeoff", "batching", "memory", "agreement")
    },
}
GENERATE = [*_PAIR, "task=generate", "input=corpus/text.en", "output=generated/text.de", "decoding.batch_size=2"]
DRAFTERS = ("drafter", "adapted", "heads")
DOWNLOAD = {"url": "https://example.org/train.en.gz", "version": '"etag"'}

_KEPT = (
    *("corpus/*", "*/model/*", "reports/*.json", "generated/*", "sweep/0/job.json", "cache/*/*", "expected.json"),
    *(f"{name}/{file}" for name in TRAINING for file in ("recipe.json", "last.ckpt")),
    *("verifier/samples.json", "verifier/wandb/run.json", "adapted/states/*"),
)


def unpack(stored, folder):
    """A copy to work in. Checkpoints are kept gzipped, since most of a tiny one is padding."""
    shutil.copytree(stored, folder, dirs_exist_ok=True)
    for file in list(folder.rglob("*.ckpt.gz")):
        file.with_suffix("").write_bytes(gzip.decompress(file.read_bytes()))
        file.unlink()
    return folder


def decoded(folder, drafter=None, verifier="verifier"):
    decoder = specdec.load(
        folder / verifier / "model", drafter and folder / drafter / "model", device="cpu", drafter_precision="exact"
    )
    results = decoder.generate(SOURCES, max_new_tokens=6, block_size=2 if drafter else 0)
    return [[result.text, result.token_ids, result.rounds, result.accepted] for result in results]


def make(stored):
    with tempfile.TemporaryDirectory() as name, chdir(name), patch.dict(os.environ, SPECDEC_CACHE=f"{name}/scratch"):
        here = Path()
        _corpus(here / "corpus")
        _models(here)
        _results(here)
        _cache(here)
        expected = {name: decoded(here, name) for name in DRAFTERS}
        expected |= {name: decoded(here, verifier=name) for name in ("verifier", "sentencepiece")}
        Path("expected.json").write_text(json.dumps(expected) + "\n")
        for file in (file for pattern in _KEPT for file in here.glob(pattern)):
            content, packed = file.read_bytes(), file.suffix == ".ckpt"
            (stored / file).parent.mkdir(parents=True, exist_ok=True)
            (stored / f"{file}{'.gz' * packed}").write_bytes(gzip.compress(content, mtime=0) if packed else content)


def _corpus(folder):
    folder.mkdir()
    sentences = [words for size in (2, 3) for words in itertools.permutations(WORDS, size)]
    (folder / "text.en").write_text("".join(f"{' '.join(words)}\n" for words in sentences))
    (folder / "text.de").write_text("".join(f"{' '.join(map(WORDS.get, words))}\n" for words in sentences))
    (folder / "dict.txt").write_text("".join(f"{word} 1\n" for word in (*WORDS, *WORDS.values())))


def _models(here):
    save, read_shard = SafeCheckpointIO.save_checkpoint, distill.read_shard

    def all_but_the_last(io, checkpoint, *arguments, **options):
        if checkpoint["global_step"] < 400:
            save(io, checkpoint, *arguments, **options)

    def kept_too(file):
        (here / "cache/distilled").mkdir(parents=True)
        return read_shard(shutil.copyfile(file, here / "cache/distilled" / file.name))

    with patch.object(SafeCheckpointIO, "save_checkpoint", all_but_the_last):
        run(here, *TRAINING["verifier"], "logger=wandb", "logger.offline=true")
        with patch.object(distill, "read_shard", kept_too):
            run(here, *TRAINING["drafter"])
        run(here, *TRAINING["adapted"])
    run(here, *TRAINING["adapted"], "adapt.kind=heads", "output_dir=heads")


def _results(here):
    for command in REPORTS.values():
        run(here, *command)
    run(here, "-m", *REPORTS["report.json"], "decoding.block_size=2", "output_dir=sweep")
    append = ResumableOutput.append

    def once(output, text):
        append(output, text)
        raise KeyboardInterrupt

    with patch.object(generate, "_BATCHES_A_WINDOW", 1), patch.object(ResumableOutput, "append", once):
        refusal(here, *GENERATE)


def _cache(here):
    split = find_split(here / "corpus/text", "en", "de")
    # SentencePiece's usual table of normalisations alone is 230 kB.
    plainly = partial(sentencepiece.SentencePieceTrainer.train, normalization_rule_name="identity")
    with patch.object(sentencepiece.SentencePieceTrainer, "train", plainly):
        tokenizer = prepared.joint_vocabulary(split, 40)
    shutil.copytree(tokenizer.file.parent, here / "cache/vocabulary")
    shutil.copytree(prepared.prepare(split, tokenizer, 16).folder, here / "cache/prepared")
    write_record(here / "cache/hub/model.json", {"files": ["config.json"]}, hub.FORMAT_VERSION)
    write_record(here / "cache/corpora/train.en.gz.part.json", DOWNLOAD, download.FORMAT_VERSION)

    learned = [key for key in TRAINING["verifier"] if not key.startswith(("data.dictionary", "data.max_length"))]
    with patch.object(sentencepiece.SentencePieceTrainer, "train", plainly):
        run(here, *learned, "data.vocab_size=40", "data.max_length=16", "output_dir=sentencepiece")


if __name__ == "__main__":
    make(Path(sys.argv[1]).absolute())
