# The splits under `data`.
_target_: specdec.data.datamodule.Corpus
