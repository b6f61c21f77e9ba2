"""`task=prepare`: learn the vocabulary and tokenise the training split. Training does this itself when needed."""

from specdec.config import Config
from specdec.data.prepared import Prepared, joint_vocabulary, prepare
from specdec.data.tokenizers import SentencePiece, read_tokenizer
from specdec.errors import SpecDecError
from specdec.models.loading import locate
from specdec.tasks import corpora, inputs


def run(config: Config) -> None:
    print(training_pairs(config, vocabulary(config)).folder)


def vocabulary(config: Config) -> SentencePiece:
    """The verifier's tokenizer if there is a verifier, or else one learned from the training split."""
    data = config.data
    if not config.verifier.path:
        return joint_vocabulary(corpora.split(data, "train"), (data.source, data.target), data.vocab_size)
    tokenizer = read_tokenizer(locate(inputs.verifier_path(config)))
    if not isinstance(tokenizer, SentencePiece):
        raise SpecDecError(
            f"task={config.task} needs a verifier that specdec trained, and {config.verifier.path} is not one. "
            'Draft for it with a smaller model of its family, or with "copy".'
        )
    return tokenizer


def training_pairs(config: Config, tokenizer: SentencePiece) -> Prepared:
    data = config.data
    return prepare(corpora.split(data, "train"), (data.source, data.target), tokenizer, data.max_length)
