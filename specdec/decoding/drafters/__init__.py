"""Ways to guess a block. `base.py` says what a drafter must do."""
