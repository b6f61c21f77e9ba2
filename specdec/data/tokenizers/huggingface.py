"""The tokenizers of Hugging Face checkpoints. The common ones load without `transformers`, whose import is slow."""

import json
import re
import threading
from collections.abc import Sequence
from functools import cached_property
from pathlib import Path
from typing import Any

import tokenizers
from tokenizers import decoders, normalizers, pre_tokenizers

from specdec.data.formats.lines import UNFINISHED
from specdec.errors import SpecDecError, unknown
from specdec.storage.cache import cached
from specdec.storage.records import read_json

VOCABULARY_FILES = ("tokenizer.json", "spiece.model", "sentencepiece.bpe.model", "source.spm", "vocab.json")
_OTHER_FILES = ("merges.txt", "target.spm", "tokenizer_config.json", "special_tokens_map.json", "added_tokens.json")

_CLASSES = {"t5": "T5", "mt5": "T5", "bart": "Bart"}  # where the tokenizer's config names none
# Options that change neither ids nor text. With any other, `transformers` decides.
_HARMLESS = {
    *("tokenizer_class", "model_max_length", "name_or_path", "special_tokens_map_file", "tokenizer_file", "backend"),
    *("errors", "trim_offsets", "legacy", "extra_ids", "sp_model_kwargs", "is_local", "local_files_only"),
}
_TIDIED = (" .", " ?", " !", " ,", " ' ", " n't", " 'm", " 's", " 've", " 're")  # "clean-up" strips these, in order


def read_huggingface_tokenizer(folder: Path) -> "DirectTokenizer | AutomaticTokenizer":
    try:
        return DirectTokenizer.open(folder) or AutomaticTokenizer(folder)
    except SpecDecError:
        raise
    except Exception as error:  # the tokenizers library raises bare Exceptions
        raise SpecDecError(f"The tokenizer in {folder} is incomplete or damaged ({error}). Copy it again.") from error


class _Files:
    folder: Path
    class_name: str
    tidies: bool

    @cached_property
    def files(self) -> list[Path]:
        """With the tokenizer's class named, since a folder of ours has no model type to infer it from."""
        files = {name: self.folder / name for name in VOCABULARY_FILES + _OTHER_FILES if (self.folder / name).exists()}
        options = _optional_json(self.folder / "tokenizer_config.json")
        if not options.get("tokenizer_class"):
            text = json.dumps(options | {"tokenizer_class": self.class_name}, indent=2)

            def write(folder: Path) -> None:
                (folder / "tokenizer_config.json").write_text(text)

            files["tokenizer_config.json"] = cached("tokenizer", text, write) / "tokenizer_config.json"
        return list(files.values())

    def decode(self, ids: Sequence[int]) -> str:
        raise NotImplementedError

    def settled(self, ids: Sequence[int]) -> str:
        text = self.decode(ids).rstrip(UNFINISHED)
        # Clean-up removes the spaces in " n't", " ' " and the like, so what follows a late space is still open.
        return re.sub(r"( \S{0,2})+$", "", text) if self.tidies else text


class DirectTokenizer(_Files):
    """T5's or BART's `tokenizer.json`, set up as `transformers` sets it up."""

    def __init__(self, folder: Path, class_name: str, backend: tokenizers.Tokenizer, tidies: bool) -> None:
        self.folder, self.class_name, self._backend, self.tidies = folder, class_name, backend, tidies

    @classmethod
    def open(cls, folder: Path) -> "DirectTokenizer | None":
        """`None` unless the folder holds nothing that `transformers` might read differently."""
        options = _optional_json(folder / "special_tokens_map.json") | _optional_json(folder / "tokenizer_config.json")
        family = _CLASSES.get(str(_optional_json(folder / "config.json").get("model_type")))
        kind = re.sub("Tokenizer(Fast)?$", "", options.get("tokenizer_class") or family or "")
        if kind not in ("T5", "Bart", "Roberta") or not (folder / "tokenizer.json").exists():
            return None
        backend = tokenizers.Tokenizer.from_file(str(folder / "tokenizer.json"))
        backend.no_truncation()
        backend.no_padding()
        tidies = bool(options.pop("clean_up_tokenization_spaces", False)) and kind == "T5"  # never after BPE
        if (folder / "added_tokens.json").exists() or not _asks_nothing_more(options, backend):
            return None
        usual = _set_up_t5(backend) if kind == "T5" else _set_up_bart(backend)
        return cls(folder, f"{kind}Tokenizer", backend, tidies) if usual else None

    def encode(self, texts: Sequence[str]) -> list[list[int]]:
        return [encoding.ids for encoding in self._backend.encode_batch_fast(list(texts))]

    encode_targets = encode

    def decode(self, ids: Sequence[int]) -> str:
        text = self._backend.decode(list(ids), skip_special_tokens=True)
        for spaced in _TIDIED if self.tidies else ():
            text = text.replace(spaced, spaced.strip())
        return text

    def vocabulary(self) -> dict[str, int]:
        return self._backend.get_vocab()


def _asks_nothing_more(options: dict[str, Any], backend: tokenizers.Tokenizer) -> bool:
    """Whether `options` only repeat what `tokenizer.json` says."""
    added = backend.get_added_tokens_decoder()
    special = {token.content: token for token in added.values() if token.special}

    def repeats(described: str | dict[str, Any], token: tokenizers.AddedToken | None = None) -> bool:
        if isinstance(described, str):
            return described in special
        token = token or special.get(described["content"])
        flags = ("content", "lstrip", "rstrip", "single_word", "special")
        return token is not None and all(described[flag] == getattr(token, flag) for flag in flags if flag in described)

    for key, value in options.items():
        if key in _HARMLESS or not value:
            continue
        if key == "added_tokens_decoder":
            same = all(int(index) in added and repeats(token, added[int(index)]) for index, token in value.items())
        elif key.endswith("_special_tokens"):
            same = isinstance(value, list) and all(map(repeats, value))
        else:
            same = key.endswith("_token") and repeats(value)
        if not same or (key in ("eos_token", "sep_token") and "</s>" not in str(value)):
            return False
    return True


def _set_up_t5(backend: tokenizers.Tokenizer) -> bool:
    """`transformers` keeps the file's pieces and its map of characters, and has its own rules for spaces."""
    steps: Any = backend.normalizer if isinstance(backend.normalizer, normalizers.Sequence) else [backend.normalizer]
    maps = [step for step in steps if isinstance(step, normalizers.Precompiled)]
    backend.normalizer = normalizers.Sequence(maps[:1])
    backend.pre_tokenizer = pre_tokenizers.Sequence([pre_tokenizers.WhitespaceSplit(), pre_tokenizers.Metaspace()])
    backend.decoder = decoders.Metaspace()
    usual = isinstance(backend.model, tokenizers.models.Unigram) and backend.token_to_id("<unk>") == 2
    return usual and backend.encode("<extra_id_99>").tokens == ["<extra_id_99>", "</s>"]


def _set_up_bart(backend: tokenizers.Tokenizer) -> bool:
    backend.normalizer = normalizers.Sequence([])
    backend.pre_tokenizer = pre_tokenizers.ByteLevel(add_prefix_space=False)
    backend.decoder = decoders.ByteLevel()
    usual = isinstance(backend.model, tokenizers.models.BPE)
    return usual and backend.encode("<mask>").tokens == ["<s>", "<mask>", "</s>"]


class AutomaticTokenizer(_Files):
    """Whatever `transformers` makes of a folder. This is also the one that knows of language codes."""

    def __init__(self, folder: Path) -> None:
        from transformers import AutoTokenizer, PreTrainedConfig

        self.folder = folder
        # A folder of ours names the tokenizer's class, and its config.json would only draw a warning.
        config = PreTrainedConfig() if "format_version" in _optional_json(folder / "config.json") else None
        self._tokenizer = tokenizer = AutoTokenizer.from_pretrained(folder, config=config, trust_remote_code=False)
        self._lock = threading.Lock()  # encoding resets options of the tokenizer, which threads share
        self.class_name, self.tidies = type(tokenizer).__name__, tokenizer.clean_up_tokenization_spaces
        self.languages = _language_codes(tokenizer)
        self._codes = set(self.languages.values())
        # Marian reads the target's code in the source. mBART ends a source with a code, and starts its decoder
        # with one. The others begin both sides with theirs.
        self.language_field: str | None = None
        if self.languages and hasattr(tokenizer, "src_lang"):
            self.language_field = "start" if self.encode([""])[0][-1] in self._codes else "forced_first"
            if self.class_name.startswith("Nllb"):  # old releases had the code last, and the model wants it first
                self.language_field = "forced_first"

    def encode(self, texts: Sequence[str]) -> list[list[int]]:
        with self._lock:
            return self._tokenizer(list(texts), verbose=False)["input_ids"] if texts else []

    def encode_targets(self, texts: Sequence[str]) -> list[list[int]]:
        if self.language_field and not self._tokenizer.tgt_lang:
            raise SpecDecError(f"The tokenizer in {self.folder} names no tgt_lang. Set it in tokenizer_config.json.")
        with self._lock:
            return self._tokenizer(text_target=list(texts), verbose=False)["input_ids"] if texts else []

    def with_languages(self, ids: list[int], source: str | None, target: str | None) -> list[int]:
        """`ids`, which `encode` gave, with whichever of these codes the model reads in its source."""
        if self.language_field is None:
            if source is not None:
                raise SpecDecError("This model has no code for the source's language. Leave source_language out.")
            return ids if target is None else [self.languages[target], *ids[ids[0] in self._codes :]]
        if source is None:
            return ids
        if source not in self.languages:
            raise unknown("source_language", source, self.languages)
        return [*ids[:-1], self.languages[source]] if ids[-1] in self._codes else [self.languages[source], *ids[1:]]

    def decode(self, ids: Sequence[int]) -> str:
        with self._lock:
            return self._tokenizer.decode([n for n in ids if n not in self._codes], skip_special_tokens=True)

    def vocabulary(self) -> dict[str, int]:
        return self._tokenizer.get_vocab()

    def __reduce__(self) -> tuple[Any, ...]:
        return type(self), (self.folder,)


def _language_codes(tokenizer: Any) -> dict[str, int]:
    if hasattr(tokenizer, "lang_code_to_id"):  # mBART's de_DE, M2M100's de
        return dict(tokenizer.lang_code_to_id)
    if hasattr(tokenizer, "src_lang"):  # NLLB's deu_Latn
        codes = [token for token in tokenizer.all_special_tokens if re.fullmatch("[a-z]{3}_[A-Z][a-z]{3}", token)]
    else:  # Marian's >>deu<<
        codes = getattr(tokenizer, "supported_language_codes", [])
    return {code.strip("<>"): tokenizer.convert_tokens_to_ids(code) for code in codes}


def _optional_json(file: Path) -> dict[str, Any]:
    return read_json(file) if file.exists() else {}
