import os
import socket

import pytest


@pytest.fixture(autouse=True)
def home(tmp_path_factory, monkeypatch):
    """No key, an empty home folder, and for W&B's server a socket of ours that nothing may connect to."""
    home = tmp_path_factory.mktemp("home")
    for name in [name for name in os.environ if name.startswith(("WANDB_", "XDG_", "NETRC"))]:
        monkeypatch.delenv(name)
    with socket.create_server(("127.0.0.1", 0)) as server:
        monkeypatch.setenv("HOME", str(home))
        monkeypatch.setenv("WANDB_BASE_URL", f"http://127.0.0.1:{server.getsockname()[1]}")
        monkeypatch.setenv("WANDB_ERROR_REPORTING", "false")
        yield home
        server.setblocking(False)
        with pytest.raises(BlockingIOError):
            server.accept()
