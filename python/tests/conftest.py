import os
import tempfile
from pathlib import Path

import pytest

import gpulease
from harness import Host


@pytest.fixture(autouse=True)
def no_settings(monkeypatch):
    for name in [name for name in os.environ if name.startswith("GPULEASE_") and name != "GPULEASE_TEST_BINARY"]:
        monkeypatch.delenv(name)


@pytest.fixture
def host():
    """In the no-set-up mode, until `serve` is called. Its folder's path is short enough for a socket."""
    with tempfile.TemporaryDirectory(prefix="gpulease-test-", dir="/var/tmp") as folder:
        host = Host(Path(folder))
        yield host
        host.clean_up()


@pytest.fixture
def client(host):
    with gpulease.Client(socket=host.serve().socket) as client:
        yield client
