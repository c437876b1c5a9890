import logging

import pytest


@pytest.fixture(autouse=True)
def cache(tmp_path_factory, monkeypatch):
    """A cache of its own for each test, away from the test's data."""
    folder = tmp_path_factory.mktemp("cache")
    monkeypatch.setenv("NINEFOLD_CACHE", str(folder))
    return folder


@pytest.fixture
def said(monkeypatch):
    """The warnings logged so far, whatever handlers the command line has put on the logger."""

    messages = []
    log = logging.getLogger("ninefold")
    monkeypatch.setattr(log, "warning", lambda text, *values: messages.append(text % values))
    return messages
