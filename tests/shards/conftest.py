import logging

import pytest
from support import need

from ninefold.shards import retry

from .serving import Server


@pytest.fixture(autouse=True)
def cache(tmp_path_factory, monkeypatch):
    """A cache of its own for each test, away from the test's data."""
    folder = tmp_path_factory.mktemp("cache")
    monkeypatch.setenv("NINEFOLD_CACHE", str(folder))
    for name in "NINEFOLD_CACHE_SIZE", "NINEFOLD_CACHE_PATHS":
        monkeypatch.delenv(name, raising=False)
    return folder


@pytest.fixture
def server(tmp_path, monkeypatch):
    need("aiohttp")
    monkeypatch.setenv("no_proxy", "127.0.0.1")
    monkeypatch.setenv("NINEFOLD_RETRY_SECONDS", "20")
    monkeypatch.setattr(retry, "FIRST_PAUSE", 0.01)
    monkeypatch.setattr(retry, "_WARN_EVERY", 0)
    started = Server(tmp_path / "www")
    yield started
    started.stop()


@pytest.fixture
def said(monkeypatch):
    """The warnings logged so far, whatever handlers the command line has put on the logger."""

    messages = []
    log = logging.getLogger("ninefold")
    monkeypatch.setattr(log, "warning", lambda text, *values: messages.append(text % values))
    return messages
