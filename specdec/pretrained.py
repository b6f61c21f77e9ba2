"""A trained model with its tokenizer, from wherever it is kept."""

import filecmp
import re
from dataclasses import replace
from pathlib import Path
from typing import Any

from specdec.data.dictionary import read_dictionary
from specdec.data.fairseq_tokenizers import Gpt2Tokenizer, SubwordTokenizer, numbers_gpt2_tokens
from specdec.data.huggingface_tokenizers import AutomaticTokenizer
from specdec.data.tokenizers import Tokenizer, read_tokenizer
from specdec.errors import SpecDecError
from specdec.models import fairseq, hub
from specdec.models.checkpoint import Checkpoint
from specdec.models.loading import locate, read_checkpoint

_GPT2 = "openai-community/gpt2"


def read_model(name: str | Path, needs_dictionary: bool = True) -> tuple[Checkpoint, Tokenizer | None]:
    """`name` is a folder, a Hugging Face name or a fairseq file. A folder need not have a tokenizer.

    needs_dictionary: refuse a fairseq file with no dictionary beside it. A drafter can use its verifier's.
    """
    path = locate(name)
    if path.is_file():
        checkpoint, options = fairseq.read_fairseq(path)
        if not (needs_dictionary or fairseq.beside(path, *fairseq.DICTIONARIES)):
            return checkpoint, None
        return checkpoint, _fairseq_tokenizer(path, options, checkpoint.network.architecture.vocab_size)
    checkpoint, tokenizer = read_checkpoint(path), read_tokenizer(path)
    if isinstance(tokenizer, AutomaticTokenizer) and tokenizer.languages:
        size = checkpoint.network.architecture.vocab_size
        languages = {code: token for code, token in tokenizer.languages.items() if token < size}
        generation = replace(checkpoint.generation, languages=languages, language_field=tokenizer.language_field)
        checkpoint = replace(checkpoint, generation=generation)
    return checkpoint, tokenizer


def vocabulary_mismatch(*models: tuple[Checkpoint, Tokenizer | None]) -> str | None:
    """How the vocabularies of two models differ, if they do."""
    vocabularies = [tokenizer.vocabulary() for _, tokenizer in models if tokenizer is not None]
    if len(vocabularies) < 2:  # then the sizes are all that there is to compare
        first, second = (checkpoint.network.architecture.vocab_size for checkpoint, _ in models)
        return None if first == second else f"{first:,} tokens against {second:,}"
    # One may have tokens added after the other's last; all the ids that both use must mean the same.
    smaller, larger = sorted(vocabularies, key=len)
    differing = sum(larger.get(token) != index for token, index in smaller.items())
    return f"{differing:,} of {len(smaller):,} tokens have other ids" if differing else None


def _fairseq_tokenizer(file: Path, options: dict[str, Any], vocab_size: int) -> SubwordTokenizer | Gpt2Tokenizer:
    languages = _languages(file, options)
    named = fairseq.beside(file, *(f"dict.{code}.txt" for code in languages))
    dictionaries = named or fairseq.beside(file, *fairseq.DICTIONARIES)
    if not dictionaries:
        wanted = " and ".join(f"dict.{code}.txt" for code in languages) or "dict.txt"
        raise SpecDecError(f"There is no dictionary beside {file}. Put {wanted} from its training data there.")
    dictionary, tokens = dictionaries[0], read_dictionary(dictionaries[0])
    for other in dictionaries[1:]:
        if read_dictionary(other) != tokens:
            raise SpecDecError(
                f"{dictionary} and {other} differ, and {file.name} has one dictionary for both sides. "
                "One is damaged or belongs to another model: copy it again, or remove it."
            )
    is_bart = "bart" in str(options.get("arch"))
    if vocab_size - len(tokens) not in (0, is_bart):  # pre-training adds <mask>, which is not in the file
        raise SpecDecError(
            f"{dictionary} makes {len(tokens):,} tokens, and {file.name} has {vocab_size:,}. "
            "It is cut off or belongs to another model. Use the dictionary that this one was trained with."
        )
    if numbers_gpt2_tokens(tokens):
        return Gpt2Tokenizer(dictionary, *_gpt2_files(file), opens_sources=is_bart)
    return SubwordTokenizer(dictionary, _codes(file), *languages)


def _languages(file: Path, options: dict[str, Any]) -> tuple[str, ...]:
    """Source and target. Options lack them if fairseq was left to infer them; `wmt14.en-de.pt` says as much."""
    given = tuple(str(options.get(f"{side}_lang") or "") for side in ("source", "target"))
    if all(re.fullmatch(r"[\w-]+", code) for code in given):
        return given
    for pair in re.findall(r"(?<![a-z])(?=([a-z]{2})-([a-z]{2})(?![a-z]))", file.name):
        if all(file.with_name(f"dict.{code}.txt").exists() for code in pair):
            return pair
    return ()


def _codes(file: Path) -> Path | None:
    found = fairseq.beside(file, *fairseq.CODES)
    for other in found[1:]:
        if not filecmp.cmp(found[0], other, shallow=False):
            raise SpecDecError(f"{found[0]} and {other} are both named like BPE codes. Keep only those of {file.name}.")
    return found[0] if found else None


def _gpt2_files(file: Path) -> tuple[Path, Path]:
    if fairseq.beside(file, *fairseq.GPT2_FILES):
        encoder, merges = (file.with_name(name) for name in fairseq.GPT2_FILES)
        return encoder, merges
    try:
        return hub.download_file(_GPT2, "vocab.json"), hub.download_file(_GPT2, "merges.txt")
    except SpecDecError as error:
        raise SpecDecError(
            f"{file.name} needs GPT-2's BPE, and it could not be downloaded from {_GPT2}. "
            f"Put {' and '.join(fairseq.GPT2_FILES)} in {file.parent}."
        ) from error
