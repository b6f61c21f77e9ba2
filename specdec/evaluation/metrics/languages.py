"""The language of the references, which decides how a metric finds their words."""

from collections.abc import Iterable
from contextlib import suppress
from dataclasses import dataclass
from itertools import islice

import langcodes
import regex

# Scripts that put no spaces between words. `UNSPACED` matches one of their letters, under regex.V1.
_CHINESE, _KANA = r"\p{Han}", r"\p{Hiragana}\p{Katakana}ー"
_OTHER_UNSPACED = r"\p{Thai}\p{Lao}\p{Khmer}\p{Myanmar}\p{Tibetan}"
UNSPACED = rf"[[{_CHINESE}{_KANA}{_OTHER_UNSPACED}]&&[\p{{L}}\p{{N}}]]"
_CHARACTER_OR_WORD = regex.compile(rf"{UNSPACED}\p{{M}}*|[\S--{UNSPACED}]+", regex.V1)

_TOKENIZERS = {"zh": "zh", "ja": "ja-mecab", "ko": "ko-mecab"}  # sacreBLEU's own choices
_SAMPLE = 2000  # texts
_MUCH = 0.3  # of the letters: one Chinese character stands for several Latin ones
_ENGLISH = regex.compile(r"\b(?:the|and|with)\b", regex.IGNORECASE)
_OFTEN = 0.02  # of the words; in English those three are over twice that


@dataclass(frozen=True)
class Language:
    code: str  # such as "de"; or whatever else names the target side
    tokenizer: str  # sacreBLEU's
    english: bool

    @property
    def spaced(self) -> bool:
        """Whether spaces mark its words."""
        return self.tokenizer not in ("zh", "ja-mecab", "char")

    @property
    def units(self) -> str:
        """What `words` gives, for a signature."""
        return "words" if self.spaced else "characters, and the words of spaced scripts"

    def words(self, text: str) -> list[str]:
        return text.split() if self.spaced else _CHARACTER_OR_WORD.findall(text)

    @classmethod
    def of(cls, name: str | None, texts: Iterable[str]) -> "Language":
        """`name` is a code, as zh, zh_CN and zho_Hans are. It may be only a column's name, so the text counts too."""
        code = name or ""
        with suppress(ValueError):
            code = langcodes.Language.get(code).prefer_macrolanguage().language or code
        sample = " ".join(islice(texts, _SAMPLE))
        letters = regex.sub(r"\P{L}+", "", sample)

        def share(characters: str) -> float:
            return len(regex.findall(f"[{characters}]", letters)) / max(len(letters), 1)

        if code in _TOKENIZERS:
            tokenizer = _TOKENIZERS[code]
        elif share(_CHINESE + _KANA) > _MUCH:
            tokenizer = _TOKENIZERS["ja" if share(_KANA) > share(_CHINESE) / 10 else "zh"]
        elif share(r"\p{Hangul}") > _MUCH:
            tokenizer = _TOKENIZERS["ko"]
        else:
            tokenizer = "char" if share(_OTHER_UNSPACED) > _MUCH else "13a"
        english = code == "en" or len(_ENGLISH.findall(sample)) > _OFTEN * len(sample.split())
        return cls(code, tokenizer, english and share("^A-Za-z") < _MUCH)
