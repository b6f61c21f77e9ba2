"""`task=prepare`: learn the vocabulary and tokenise the training split. Training does this itself when needed."""

from specdec.config import Config
from specdec.tasks.parts.vocabularies import training_pairs, vocabulary


def run(config: Config) -> None:
    print(training_pairs(config, vocabulary(config)).folder)
