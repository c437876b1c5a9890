"""Telling a passing fault of a server from a lasting one, and waiting for the passing ones to end."""

import errno
import logging
import os
import random
import threading
import time
from collections.abc import Callable, Iterator
from contextlib import contextmanager
from typing import TypeVar

from .errors import NinefoldError, Refused, Unreachable
from .urls import is_http, shown

log = logging.getLogger("ninefold")
T = TypeVar("T")

RETRY_SECONDS = 300.0
FIRST_PAUSE, LONGEST_PAUSE = 0.1, 10.0
_WARN_EVERY = 30  # seconds; an outage meets every thread at once
_warned = -float("inf")
_CREDENTIALS = "Check the address and your credentials"


@contextmanager
def translated(location: str) -> Iterator[None]:
    """Turn a client's error into ours. Its text is dropped, since it may repeat a password or a signature."""
    try:
        yield
    except NinefoldError:
        raise
    except Exception as error:
        raise _judge(error, shown(location)) from None


def _judge(error: BaseException, label: str) -> Exception:
    if isinstance(error, FileNotFoundError) and is_http(label):
        error = error.__cause__ or error  # fsspec reports any failed HTTP request as a missing file
    kind = type(error).__name__
    status = getattr(error, "status", None) or getattr(error, "code", None)
    status = status if isinstance(status, int) else 0
    if isinstance(error, FileNotFoundError) or status in (404, 410):
        return FileNotFoundError(f"{label} does not exist")
    if isinstance(error, PermissionError) or "Credential" in kind or status in (401, 403):
        return Refused(f"Cannot read {label}: access is refused ({status or kind}). {_CREDENTIALS}.")
    reason = f"HTTP {status}" if status else kind
    malformed = isinstance(error, ValueError | TypeError) or "Validation" in kind  # bad certificates too
    rejected = getattr(error, "errno", None) == errno.EINVAL or 400 <= status < 500  # s3fs's word for a 400
    if malformed or (rejected and status not in (408, 429)):
        return Refused(f"Cannot read {label} ({reason}). {_CREDENTIALS}.")
    if isinstance(error, OSError) and error.errno and error.errno in errno.errorcode:
        reason += f", {os.strerror(error.errno)}"
    return Unreachable(f"Cannot read {label} ({reason})")


def retried(attempt: Callable[[], T], *, seen: bool = False, stopped: threading.Event | None = None) -> T:
    """Call `attempt` until its source answers, or for $NINEFOLD_RETRY_SECONDS from the first failure.

    With `seen` the file was there before, so a denial is waited out too: a server that is starting up may not
    yet know its buckets or its users.
    """
    passing = (Unreachable, Refused, FileNotFoundError) if seen else (Unreachable,)
    patience, pause, deadline = _patience(), FIRST_PAUSE, None
    while True:
        try:
            return attempt()
        except passing as error:
            fault = str(error).removesuffix(".")
        deadline = deadline or time.monotonic() + patience
        if (left := deadline - time.monotonic()) > 0:
            _warn(fault, left)
            # At random, so that a cluster's ranks do not all return to a weak server at once.
            if not (stopped or threading.Event()).wait(min(left, pause * random.uniform(0.5, 1))):
                pause = min(2 * pause, LONGEST_PAUSE)
                continue
        raise Unreachable(
            f"{fault}. Gave up after {patience:g} s. Check the server and the network, then run the same "
            "command again; NINEFOLD_RETRY_SECONDS sets how long to wait."
        )


def _warn(fault: str, left: float) -> None:
    global _warned
    if time.monotonic() - _warned > _WARN_EVERY:
        _warned = time.monotonic()
        log.warning("%s. Trying again for up to %.0f s.", fault, left)


def _patience() -> float:
    text = os.environ.get("NINEFOLD_RETRY_SECONDS")
    try:
        return float(text or RETRY_SECONDS)
    except ValueError:
        raise NinefoldError(
            f"NINEFOLD_RETRY_SECONDS is {text!r}, but must be a number such as 600."
        ) from None
