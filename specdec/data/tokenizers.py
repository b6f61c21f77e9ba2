"""Text to token ids and back: SentencePiece for our own models, `transformers` for Hugging Face's."""

import io
import re
import threading
from collections.abc import Iterable, Sequence
from pathlib import Path
from typing import Protocol

import sentencepiece

from specdec.data.dictionary import BOS, EOS, PAD, UNKNOWN
from specdec.data.fairseq_tokenizers import MANIFEST, read_manifest
from specdec.errors import SpecDecError

SENTENCEPIECE_FILE = "sentencepiece.model"
_UNFINISHED = "\ufffd"  # how the first bytes of a character read until its last has come
_HUGGINGFACE_FILES = ("tokenizer.json", "spiece.model", "vocab.json")
_HUGGINGFACE_EXTRAS = ("merges.txt", "tokenizer_config.json", "special_tokens_map.json", "added_tokens.json")


class Tokenizer(Protocol):
    @property
    def files(self) -> list[Path]:
        """All that a model folder needs to hold this tokenizer."""

    def encode(self, texts: Sequence[str]) -> list[list[int]]:
        """The ids of each text, with the special tokens that the model expects. The last is EOS."""

    def encode_targets(self, texts: Sequence[str]) -> list[list[int]]:
        """The same for the target side, which may have its own language and special tokens."""

    def decode(self, ids: Sequence[int]) -> str:
        """The text of `ids`, without special tokens."""

    def settled(self, ids: Sequence[int]) -> str:
        """As much of the text of `ids` as no further token can change."""

    def vocabulary(self) -> dict[str, int]: ...


class SentencePiece:
    def __init__(self, file: Path) -> None:
        self.file, self.files = file, [file]
        try:
            self._model = sentencepiece.SentencePieceProcessor(model_proto=file.read_bytes())
        except (OSError, RuntimeError) as error:
            raise SpecDecError(f"The tokenizer {file} is missing or damaged. Copy it again.") from error
        if not self._model.serialized_model_proto() or not len(self._model):
            raise SpecDecError(f"The tokenizer {file} is empty. Copy it again.")

    def encode(self, texts: Sequence[str]) -> list[list[int]]:
        return self._model.encode(list(texts), add_eos=True)

    encode_targets = encode

    def decode(self, ids: Sequence[int]) -> str:
        return self._model.decode(list(ids))

    def settled(self, ids: Sequence[int]) -> str:
        return self.decode(ids).rstrip(_UNFINISHED)

    def vocabulary(self) -> dict[str, int]:
        return {self._model.id_to_piece(index): index for index in range(len(self._model))}


def learn_sentencepiece(texts: Iterable[str], size: int, file: Path) -> None:
    """Learn at most `size` BPE pieces."""
    model = io.BytesIO()
    try:
        sentencepiece.SentencePieceTrainer.train(
            sentence_iterator=iter(texts),
            model_writer=model,
            model_type="bpe",
            vocab_size=size,
            hard_vocab_limit=False,
            character_coverage=1.0,
            input_sentence_size=2_000_000,
            max_sentence_length=1 << 15,
            bos_id=BOS,
            pad_id=PAD,
            eos_id=EOS,
            unk_id=UNKNOWN,
            minloglevel=2,
        )
    except (RuntimeError, ValueError) as error:
        raise SpecDecError(
            f"Cannot learn a vocabulary of {size} pieces ({error}). Check the training text and data.vocab_size."
        ) from error
    file.write_bytes(model.getvalue())


class HuggingFaceTokenizer:
    def __init__(self, folder: Path) -> None:
        from transformers import AutoTokenizer

        try:
            self._tokenizer = AutoTokenizer.from_pretrained(folder, trust_remote_code=False)
        except Exception as error:  # the tokenizers library raises bare Exceptions
            raise SpecDecError(f"The tokenizer in {folder} is damaged ({error}). Copy it again.") from error
        self.files = [folder / name for name in _HUGGINGFACE_FILES + _HUGGINGFACE_EXTRAS if (folder / name).exists()]
        self._lock = threading.Lock()  # encoding resets options of the Rust tokenizer, which threads share

    def encode(self, texts: Sequence[str]) -> list[list[int]]:
        with self._lock:
            return self._tokenizer(list(texts), verbose=False)["input_ids"] if texts else []

    def encode_targets(self, texts: Sequence[str]) -> list[list[int]]:
        with self._lock:
            return self._tokenizer(text_target=list(texts), verbose=False)["input_ids"] if texts else []

    def decode(self, ids: Sequence[int]) -> str:
        with self._lock:
            return self._tokenizer.decode(list(ids), skip_special_tokens=True)

    def settled(self, ids: Sequence[int]) -> str:
        text = self.decode(ids).rstrip(_UNFINISHED)
        if self._tokenizer.clean_up_tokenization_spaces:
            # It removes the spaces in " n't", " ' " and the like, so what follows a late space is still open.
            text = re.sub(r"( \S{0,2})+$", "", text)
        return text

    def vocabulary(self) -> dict[str, int]:
        return self._tokenizer.get_vocab()


def read_tokenizer(folder: Path) -> Tokenizer | None:
    """The tokenizer in a model's folder. A model with none still decodes token ids."""
    if (folder / MANIFEST).exists():
        return read_manifest(folder)
    if (folder / SENTENCEPIECE_FILE).exists():
        return SentencePiece(folder / SENTENCEPIECE_FILE)
    if any((folder / name).exists() for name in _HUGGINGFACE_FILES):
        return HuggingFaceTokenizer(folder)
    return None
