"""Training the drafters that read a verifier's states: collecting those, and learning from them."""
