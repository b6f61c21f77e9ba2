"""The keys under `data`."""

from dataclasses import dataclass

from specdec.errors import SpecDecError


@dataclass
class DataConfig:
    root: str | None = None
    train: str | None = None
    valid: str | None = None
    test: str | None = None
    source: str = "en"  # the two sides: languages, file endings, columns or fields
    target: str = "de"
    references: list[str] | None = None  # further references, each named as the target is
    encoding: str | None = None  # of the splits and of `input`; by default UTF-8
    columns: list[str] | None = None  # of a table, by name or number: the source's, the target's, further references'
    separator: str | None = None  # of a table with no header
    lists: str | None = None  # what a list in the target's field holds: "references" or "sentences"
    limit: int | None = None
    samples: dict[str, str] | None = None  # a bundled stand-in for a test split that is absent
    toy: bool = False  # the default root is the generated toy corpus
    tokenizer: str | None = None  # a model whose tokenizer is used, in place of a learned one
    dictionary: str | None = None  # or a fairseq dictionary for both sides
    bpe_codes: str | None = None  # with it: Moses and these subword-nmt codes segment the text
    segmented: bool = False  # the text is in BPE pieces already, as a dictionary with no codes implies
    vocab_size: int = 32_000
    max_length: int = 256  # longer pairs are not trained on
    truncate: bool = False  # a longer source is cut to max_length, and its pair is kept
    batch_tokens: int = 4096
    workers: int | None = None  # processes that tokenise; by default one a core, up to 16

    def __post_init__(self) -> None:
        for name in ("limit", "vocab_size", "batch_tokens"):
            if (value := getattr(self, name)) is not None and value < 1:
                raise SpecDecError(f"data.{name} must be at least 1, not {value}.")
