"""A cut-off or garbled file of ours ends in a SpecDecError that names it, or in exactly the right result."""

import pytest

from specdec.errors import SpecDecError
from tests.damage import TRIALS, cut_off, damaged, garbled
from tests.promises.readers import SAMPLES, checkpoint
from tests.promises.samples import each

pytestmark = pytest.mark.slow


@pytest.mark.parametrize("damage", [cut_off, garbled])
@each("sample", SAMPLES, lambda sample: sample.record, sets=slice(1))  # one reader serves every set
def test_damage_is_refused_or_changes_nothing(stored, sample, damage):
    record = stored / sample.record
    right, refused = sample.read(record), 0
    for _ in damaged(sorted(record.parent.iterdir()) if sample.whole_folder else [record], damage):
        try:
            assert sample.read(record) == right
        except SpecDecError as error:
            assert str(record.parent) in str(error)
            refused += 1
    assert refused > TRIALS / 3


def test_a_tensor_that_is_marked_as_a_folder_is_not_left_unfilled(stored):
    file = stored / "verifier/last.ckpt"
    content = bytearray(file.read_bytes())
    entry = content.rindex(b"PK\x01\x02", 0, content.rindex(b"/data/0"))  # in the zip's central directory
    content[entry + 38] |= 0x10
    file.write_bytes(content)
    with pytest.raises(SpecDecError, match="damaged"):
        checkpoint(file)
