"""Seeded damage to files. SPECDEC_TRIALS sets how many times each test tries."""

import os
import random

TRIALS = int(os.environ.get("SPECDEC_TRIALS", "60"))
_MEANINGFUL = [bytes([byte]) for byte in b'"<&\n\t,7']


def damaged(files, damage):
    """Yield one of `files` at a time, while it is damaged."""
    generator = random.Random(0)
    for _ in range(TRIALS):
        file = generator.choice(files)
        whole = file.read_bytes()
        file.write_bytes(damage(whole, generator))
        yield file
        file.write_bytes(whole)


def cut_off(content, generator):
    return content[: generator.randrange(1, len(content))]


def garbled(content, generator):
    at = generator.randrange(len(content))
    noise = generator.choice([generator.randbytes(1), generator.randbytes(4), *_MEANINGFUL])
    return content[:at] + noise + content[at + generator.choice([0, len(noise)]) :]
