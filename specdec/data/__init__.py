"""Files to token ids: readers, tokenizers, prepared corpora, batches and the LightningDataModule."""
