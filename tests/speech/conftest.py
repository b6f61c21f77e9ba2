import pytest

import specdec
from specdec.decoding.engine import Engine
from tests.speech import whispers


@pytest.fixture(scope="session")
def whisper_folder(tmp_path_factory):
    return whispers.save(whispers.model(), tmp_path_factory.mktemp("whisper"))


@pytest.fixture(scope="session")
def whisper(whisper_folder):
    """It drafts for itself, in fewer bits."""
    return specdec.load(whisper_folder, whisper_folder)


@pytest.fixture
def uncalibrated(monkeypatch):
    """For tests that load many models, and fix their block sizes."""
    monkeypatch.setattr(Engine, "calibrate", lambda _: None)
