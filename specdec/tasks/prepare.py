"""`task=prepare`: learn the vocabulary and tokenise the training split. Training does this itself when needed."""

from specdec.config import Config
from specdec.data.prepared import Prepared, joint_vocabulary, prepare
from specdec.data.tokenizers import Tokenizer, read_tokenizer
from specdec.errors import SpecDecError
from specdec.models.loading import locate
from specdec.tasks import corpora, inputs


def run(config: Config) -> None:
    print(training_pairs(config, vocabulary(config)).folder)


def vocabulary(config: Config) -> Tokenizer:
    """The verifier's tokenizer if there is a verifier, or the one that `data` names, or else a learned one."""
    data = config.data
    model = inputs.verifier_path(config) if config.verifier.path else data.tokenizer
    if not model:
        return joint_vocabulary(corpora.split(data, "train"), (data.source, data.target), data.vocab_size)
    tokenizer = read_tokenizer(locate(model))
    if tokenizer is None:
        raise SpecDecError(f"{model} has no tokenizer, and task={config.task} needs one. Put its files there.")
    return tokenizer


def training_pairs(config: Config, tokenizer: Tokenizer) -> Prepared:
    data = config.data
    return prepare(corpora.split(data, "train"), (data.source, data.target), tokenizer, data.max_length, data.truncate)
