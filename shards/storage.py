"""Where a shard's bytes come from. No other module knows whether a location is a path or a URL.

A location is a string. A compressed or remote file is copied, unpacked, to a local folder, and read there.
"""

import os
import re
import resource
import time
from collections.abc import Iterator, Sequence
from contextlib import contextmanager
from functools import lru_cache
from pathlib import Path
from typing import IO, Any, NamedTuple

from .errors import NinefoldError, ShardError
from .files import atomic_write, lock
from .limits import check_expansion
from .machine import cache_dir
from .names import digest_of, printable
from .work import Progress, Tally

RETRY_PAUSES = (0.05, 0.5, 3.0)  # seconds; a network file system often recovers
MAX_OPEN_FILES = 256
_COMPRESSIONS = {b"\x1f\x8b\x08": "gzip", b"BZh": "bz2", b"\xfd7zXZ\0": "xz", b"\x28\xb5\x2f\xfd": "zstd"}


class Stamp(NamedTuple):
    """Cheap to get, and different after almost any change. It triggers a recheck, and proves nothing."""

    size: int
    version: str


def is_url(location: str) -> bool:
    return re.match(r"[a-zA-Z][a-zA-Z0-9+]*://", location) is not None


def absolute(name: str | os.PathLike[str]) -> str:
    """The location that a user's path or URL stands for. Links are kept: they may point into a blob store."""
    text = os.fspath(name).removeprefix("file://")
    return text if is_url(text) else os.path.abspath(os.path.expanduser(text))  # noqa: PTH100, PTH111


def shown(location: str) -> str:
    """The location for messages, without the password or signed query that a URL may hold."""
    return printable(re.sub(r"(?<=://)[^/]*@|\?.*", "", location) if is_url(location) else location)


def split(location: str) -> tuple[str, str]:
    """(folder, file name), with nothing secret in either."""
    folder, _, name = (shown(location) if is_url(location) else location).rpartition("/")
    return folder or "/", name


def stamp(location: str) -> Stamp:
    """Raises FileNotFoundError when there is no such file."""
    if not is_url(location):
        status = Path(location).stat()
        return Stamp(status.st_size, str(status.st_mtime_ns))
    with _remote(location) as (system, path):
        info = system.info(path)
    versions = (info.get(key) for key in ("ETag", "etag", "mtime", "LastModified", "Last-Modified"))
    return Stamp(info.get("size") or 0, str(next(filter(None, versions), "")))


def is_plain(location: str) -> bool:
    """Whether the file can be read by offset where it is."""
    if is_url(location):
        return False
    with Path(location).open("rb") as file:
        return _compression(file.read(262)) is None


def plain_copy(location: str, folder: Path | None = None, progress: Progress | None = None) -> Path:
    """A local, uncompressed copy in `folder` (by default the cache), made once for each version."""
    folder = folder or cache_dir() / "unpacked"
    version, stem = stamp(location), digest_of([location])
    copy = folder / stem / digest_of(version)
    if copy.exists():
        return copy
    copy.parent.mkdir(parents=True, exist_ok=True)
    with lock(folder / f"{stem}.lock"):
        if not copy.exists():
            for outdated in copy.parent.iterdir():
                outdated.unlink()
            with _stream(location) as file:
                unpack(file, shown(location), version.size, copy, progress)
    return copy


def unpack(file: IO[bytes], label: str, size: int, target: Path, progress: Progress | None = None) -> None:
    """Copy a stream of `size` bytes (0 if unknown) to `target`, undoing any compression."""
    tally = Tally(progress, f"Fetching {label.rpartition('/')[2]} (MiB)")
    with atomic_write(target) as out:
        for chunk in _plain_chunks(file, label, size):
            out.write(chunk)
            tally.add()
            check_expansion(label, size or out.tell(), out.tell())


class _Rejoined:
    """A stream with its first bytes put back, since a download cannot seek."""

    def __init__(self, file: IO[bytes]) -> None:
        self.file, self.head = file, file.read(262)
        self.count = 0

    def read(self, size: int) -> bytes:
        data, self.head = self.head[:size], self.head[size:]
        data = data or self.file.read(size)
        self.count += len(data)
        return data


def _plain_chunks(file: IO[bytes], label: str, size: int) -> Iterator[bytes]:
    from fsspec.compression import compr

    try:
        raw = _Rejoined(file)
        if (compression := _compression(raw.head)) not in compr:
            raise ShardError(f"{label} is compressed with {compression}, which needs: pip install zstandard")
        plain = compr[compression](raw, mode="rb")
        while chunk := plain.read(1 << 20):
            yield chunk
        if not compression and raw.count < size:
            raise EOFError
    except NinefoldError:
        raise
    except Exception as error:  # each codec and each protocol has error types of its own
        raise ShardError(
            f"{label} is cut short or damaged ({type(error).__name__}). Copy or download it again."
        ) from None


def _compression(head: bytes) -> str | None:
    if head[257:262] == b"ustar":  # a tar starts with a file name, which may start with anything
        return None
    return next((name for magic, name in _COMPRESSIONS.items() if head.startswith(magic)), None)


@contextmanager
def _stream(location: str) -> Iterator[IO[bytes]]:
    if not is_url(location):
        with Path(location).open("rb") as file:
            yield file
        return
    with _remote(location) as (system, path):
        # Block size 0 is one plain GET, which needs no ranges of the server.
        options = {"block_size": 0} if location.startswith("http") else {}
        with system.open(path, "rb", **options) as file:
            yield file


@contextmanager
def _remote(url: str) -> Iterator[tuple[Any, str]]:
    import fsspec

    protocol = url.partition("://")[0].lower()
    try:
        options: dict[str, Any] = {}
        if protocol in ("http", "https"):
            from aiohttp import ClientTimeout

            # aiohttp would otherwise ignore proxy settings, and end any download after five minutes.
            timeout = ClientTimeout(total=None, sock_connect=30, sock_read=120)
            options = {"client_kwargs": {"trust_env": True, "timeout": timeout}}
        system = fsspec.filesystem(protocol, **options)
    except (ImportError, ValueError) as error:
        fix = "pip install 'ninefold[remote]'" if protocol.startswith("http") else error
        raise ShardError(f"Cannot read {shown(url)}: {fix}") from None
    try:
        yield system, url
    except NinefoldError:
        raise
    except FileNotFoundError:
        raise FileNotFoundError(f"{shown(url)} does not exist or cannot be reached") from None
    except Exception as error:  # not its text, which may repeat the whole URL
        raise ShardError(f"Cannot read {shown(url)} ({type(error).__name__}).") from None


class _Descriptor:
    """Closes when the last reference goes, so one thread can evict a file that another is still reading."""

    number = -1

    def __init__(self, path: str) -> None:
        self.number = os.open(path, os.O_RDONLY)

    def __del__(self, close: Any = os.close) -> None:
        if self.number >= 0:
            close(self.number)


class Reader:
    """Reads byte ranges of local files, from any number of threads, with a bounded number of them open."""

    def __init__(self) -> None:
        allowed = resource.getrlimit(resource.RLIMIT_NOFILE)[0]
        self._open = lru_cache(min(MAX_OPEN_FILES, max(1, abs(allowed) // 8)))(_Descriptor)

    def read(self, path: str, offset: int, size: int, pauses: Sequence[float] | None = None) -> bytes:
        """Fewer than `size` bytes only when the file ends first."""
        try:
            file = self._open(path)
            data = os.pread(file.number, size, offset)
            while len(data) < size and (rest := os.pread(file.number, size - len(data), offset + len(data))):
                data += rest
            return data
        except OSError as error:
            pauses = RETRY_PAUSES if pauses is None else pauses
            if not pauses:
                raise ShardError(f"Cannot read {printable(path)}: {error.strerror}.") from error
        self.close()  # a stale NFS handle heals only by opening the file again
        time.sleep(pauses[0])
        return self.read(path, offset, size, pauses[1:])

    def close(self) -> None:
        self._open.cache_clear()
