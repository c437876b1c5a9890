"""Long jobs: running them on threads, and reporting how far they are."""

import threading
from collections import deque
from collections.abc import Callable, Generator, Iterable
from concurrent.futures import Future, ThreadPoolExecutor
from typing import TypeVar

from .machine import usable_cores

T = TypeVar("T")
R = TypeVar("R")

Progress = Callable[[str, int, int], None]
"""Called with (what, done, total), by one thread at a time. The total is 0 when unknown."""


class Tally:
    """Counts work that several threads do, and passes the sum to a `Progress`."""

    def __init__(self, progress: Progress | None, what: str, total: int = 0) -> None:
        self._progress, self._what, self._total = progress, what, total
        self._done = 0
        self._lock = threading.Lock()

    def add(self, count: int = 1) -> None:
        if self._progress:
            with self._lock:
                self._done += count
                self._progress(self._what, self._done, self._total)


def in_order(
    job: Callable[[T], R],
    inputs: Iterable[T],
    threads: int | None = None,
    stopped: threading.Event | None = None,
) -> Generator[R, None, None]:
    """`map` on threads, a bounded way ahead of the caller. `stopped` is set when jobs should give up.

    Threads and not processes: reading, hashing and decoding release the GIL, and a process pool is unsafe in
    a script with no `__main__` guard or with threads of its own.
    """
    threads = threads or min(usable_cores(), 32)
    if threads == 1:
        yield from map(job, inputs)
        return
    pool = ThreadPoolExecutor(threads, thread_name_prefix="ninefold-shards")
    pending: deque[Future[R]] = deque()
    try:
        for value in inputs:
            pending.append(pool.submit(job, value))
            if len(pending) > threads:
                yield pending.popleft().result()
        while pending:
            yield pending.popleft().result()
    finally:
        if stopped:
            stopped.set()
        pool.shutdown(cancel_futures=True)
