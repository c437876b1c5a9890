"""A pool of threads for work that releases the GIL."""

from collections.abc import Callable, Sequence
from concurrent.futures import ThreadPoolExecutor, wait
from typing import TypeVar

T = TypeVar("T")
R = TypeVar("R")


class Workers:
    def __init__(self, threads: int, name: str) -> None:
        self.threads = threads
        self._pool = ThreadPoolExecutor(threads, thread_name_prefix=f"ninefold-{name}")

    def each(self, work: Callable[[T], object], items: Sequence[T]) -> None:
        """Calls `work` on every item, and raises the first exception once all threads have stopped."""
        # Threads take items from one iterator, so a large image holds up nothing else, and there is
        # one future for each thread rather than for each item.
        queue = iter(list(items))

        def drain() -> None:
            for item in queue:
                work(item)

        futures = [self._pool.submit(drain) for _ in range(min(self.threads, len(items)))]
        wait(futures)
        for future in futures:
            future.result()

    def map(self, work: Callable[[T], R], items: Sequence[T]) -> list[R]:
        return list(self._pool.map(work, items))

    def by_slice(self, work: Callable[[slice], object], count: int, least: int = 1) -> None:
        """Calls `work` on slices that cover `0..count`, a few for each thread, of `least` items or more."""
        step = max(-(-count // (4 * self.threads)), least)
        self.each(work, [slice(start, start + step) for start in range(0, count, step)])

    def close(self) -> None:
        self._pool.shutdown()
