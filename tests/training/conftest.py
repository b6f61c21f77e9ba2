import pytest

from tests.runs import VERIFIER, run


@pytest.fixture(scope="session")
def trained(tmp_path_factory):
    """Holds a verifier's run where the drafter's recipe looks for one. Tests only add to it."""
    folder = tmp_path_factory.mktemp("training")
    run(folder, *VERIFIER)
    return folder


@pytest.fixture(scope="session")
def verifier(trained):
    return trained / "outputs/smoke/wmt14_ende_verifier/model"
