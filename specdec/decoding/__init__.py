"""The round loop, drafters, rules and baselines. Token ids in, token ids out."""
