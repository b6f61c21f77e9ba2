"""A folder of the cache is built once, and again if it has been damaged."""

import pytest

from specdec.storage.cache import cached

DAMAGE = {
    "intact": lambda file: None,
    "cut off": lambda file: file.write_bytes(b"kern"),
    "garbled": lambda file: file.write_bytes(b"kerneLs"),
    "missing": lambda file: file.unlink(),
    "its list cut off": lambda file: file.parent.with_suffix(".contents").write_text('{"a'),
    "with no list, as release 1.0.0 left it": lambda file: file.parent.with_suffix(".contents").unlink(),
}


@pytest.mark.parametrize("name", DAMAGE)
def test_a_damaged_folder_is_built_again(name):
    builds = []

    def library():
        return (
            cached("test", name, lambda to: builds.append((to / "kernels.so").write_bytes(b"kernels"))) / "kernels.so"
        )

    DAMAGE[name](library())
    assert library().read_bytes() == library().read_bytes() == b"kernels"
    assert len(builds) == (1 if name == "intact" or "1.0.0" in name else 2)
