import pytest

from tests.promises.samples import SETS, unpack


@pytest.fixture(params=SETS, ids=lambda folder: folder.name)
def stored(request, tmp_path):
    """A copy of what each release stored, in a folder that is named for it."""
    return unpack(request.param, tmp_path / request.param.name)
