"""Keeping a folder's index in step with its shards: where it lives, and when a shard is read again."""

import logging
import os
import time
from contextlib import closing
from dataclasses import dataclass, field
from pathlib import Path

from . import index, storage
from .errors import ShardError
from .files import lock
from .images import NEEDS_HEIC, reads_heic
from .index import Index, ShardIndex
from .machine import cache_dir
from .names import digest_of, printable, some
from .scan import scan
from .storage import Stamp
from .work import Progress, Tally, in_order

log = logging.getLogger("ninefold")

INDEX_NAME = "ninefold.index"
LOCK_NAME = ".ninefold.lock"
SAVE_EVERY = 120  # seconds; a job that is killed while indexing loses no more than this


@dataclass(frozen=True)
class ShardSet:
    """Shards of one folder, which share one index file."""

    folder: str
    locations: list[str]
    whole: bool  # the folder was named, so a shard that leaves it is missed
    # From the folder's manifest, if it has one: names for class numbers, and what the build left out.
    classes: list[str] = field(default_factory=list)
    passed_over: dict[str, int] = field(default_factory=dict)

    @property
    def names(self) -> list[str]:
        return [printable(storage.split(location)[1]) for location in self.locations]


def stamps_of(locations: list[str]) -> list[Stamp]:
    stamps, missing = [], []
    for location in locations:
        try:
            stamps.append(storage.stamp(location))
        except (FileNotFoundError, NotADirectoryError):
            missing.append(storage.shown(location))
    if missing:
        raise ShardError(
            f"{len(missing):,} of {len(locations):,} shards are missing: {some(missing)}. "
            "Restore them, or name only those that exist."
        )
    return stamps


def ensure_index(
    shards: ShardSet, *, accept_changes: bool = False, rescan: bool = False, progress: Progress | None = None
) -> Index:
    """The index of exactly these shards, made or mended if need be."""
    wanted = dict(zip(shards.names, stamps_of(shards.locations), strict=True))
    own_name = INDEX_NAME if shards.whole else f"ninefold-{digest_of(wanted)[:12]}.index"
    homes = [] if storage.is_url(shards.folder) else [Path(shards.folder)]
    if not rescan and homes and _is_current(found := index.load(homes[0] / own_name), wanted) and found:
        return found
    writable = bool(homes) and _can_write(homes[0])
    if not writable:
        homes.insert(0, cache_dir() / "indexes" / digest_of([shards.folder]))
        homes[0].mkdir(parents=True, exist_ok=True)
    path = homes[0] / own_name
    with lock(homes[0] / LOCK_NAME):
        earlier = [found for home in homes if (found := index.load(home / own_name))]
        if not rescan and earlier and _is_current(earlier[0], wanted):
            return earlier[0]
        known = {s.entry.name: s for found in earlier[:1] for s in found.shards}
        if not accept_changes and (gone := [name for name in known if name not in wanted]):
            raise ShardError(f"{some(gone)} went missing from {printable(shards.folder)}. {_fix(shards)}")
        if not shards.whole:  # the folder's own index saves reading them, and is no evidence of a change
            others = [s for home in homes if (found := index.load(home / INDEX_NAME)) for s in found.shards]
            known |= {s.entry.name: s for s in others if _is_fresh(s, wanted.get(s.entry.name))}
        _update(path, shards, wanted, known, accept_changes, rescan, progress)
        if not (found := index.load(path)):
            raise ShardError(f"{path} cannot be read back. Check the disk and the folder's permissions.")
        return found


def _update(
    path: Path,
    shards: ShardSet,
    wanted: dict[str, Stamp],
    known: dict[str, ShardIndex],
    accept_changes: bool,
    rescan: bool,
    progress: Progress | None,
) -> None:
    due = [
        location
        for location, (name, stamp) in zip(shards.locations, wanted.items(), strict=True)
        if rescan or name not in known or not _is_fresh(known[name], stamp)
    ]
    if known and (added := [name for name in wanted if name not in known]):
        log.warning("Adding to the index of %s: %s.", printable(shards.folder), some(added))
    tally, saved = Tally(progress, "Indexing shards", len(due)), time.monotonic()
    tally.add(0)
    with closing(in_order(scan, due)) as scans:
        for fresh in scans:
            name = fresh.entry.name
            if name in known and known[name].entry.content != fresh.entry.content and not accept_changes:
                raise ShardError(
                    f"{printable(shards.folder)}/{name} has changed since it was indexed: it held "
                    f"{known[name].entry.samples:,} samples and now holds {fresh.entry.samples:,}, "
                    f"with other content. {_fix(shards)}"
                )
            known[name] = fresh
            tally.add()
            if time.monotonic() - saved > SAVE_EVERY:
                index.save(path, [known[name] for name in wanted if name in known])
                saved = time.monotonic()
    index.save(path, [known[name] for name in wanted])


def is_untouched(folder: Path, names: list[str]) -> bool:
    """Whether a folder's shards are all there, and as they were when its index was written."""
    try:
        wanted = dict(zip(names, stamps_of([str(folder / name) for name in names]), strict=True))
    except ShardError:
        return False
    return _is_current(index.load(folder / INDEX_NAME), wanted)


def _fix(shards: ShardSet) -> str:
    data = printable(shards.folder) if shards.whole else "DATA"
    return f"Restore it, or accept the data as it is now with: ninefold shards index {data}"


def _can_write(folder: Path) -> bool:
    held = folder / LOCK_NAME
    return os.access(folder, os.W_OK) and (not held.exists() or os.access(held, os.W_OK))


def _is_fresh(shard: ShardIndex, stamp: Stamp | None) -> bool:
    entry = shard.entry
    return (entry.size, entry.version) == stamp and not (NEEDS_HEIC in entry.notes and reads_heic())


def _is_current(found: Index | None, wanted: dict[str, Stamp]) -> bool:
    if not found or [shard.entry.name for shard in found.shards] != list(wanted):
        return False
    return all(_is_fresh(shard, wanted[shard.entry.name]) for shard in found.shards)
