"""Rules decide how much of a block to keep. `base.py` says what a rule must do."""
