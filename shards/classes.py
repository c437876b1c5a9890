"""Which class a folder stands for, and which number a class gets."""

from collections.abc import Iterable, Sequence

import numpy as np

from .index import ShardIndex
from .names import is_split_folder, printable


def folder_classes(folders: Iterable[str]) -> dict[str, str | None]:
    """The class of each folder that holds images: its top level, as in torchvision's ImageFolder.

    Levels that only wrap everything else, and a level of train/val/test, do not count.
    """
    parts = {folder: [part for part in folder.split("/") if part] for folder in folders}
    level = 0
    while True:
        here = [path[level:] for path in parts.values() if len(path) > level]
        tops = {path[0] for path in here}
        wraps = len(tops) == 1 and len(here) == len(parts) and all(len(path) > 1 for path in here)
        # One "train" among other names is a vehicle; beside "val" it is a split.
        splits = sum(map(is_split_folder, tops))
        if not (wraps or splits >= 2 or (tops and splits == len(tops))):
            return {f: printable(path[level]) if len(path) > level else None for f, path in parts.items()}
        level += 1


def ordered(names: Iterable[str]) -> list[str]:
    """Class names by number: sorted as in ImageFolder, or by value when all are numbers."""
    found = sorted(set(names))
    return sorted(found, key=float) if all(name.isascii() and name.isdigit() for name in found) else found


def number_labels(
    shards: Sequence[ShardIndex], tables: Sequence[list[str]], stored: np.ndarray
) -> tuple[list[str], np.ndarray]:
    """(class names, labels) of shards read as one data set. `tables` names each shard's class numbers."""
    by_folder = folder_classes(n for s in shards if s.entry.labels == "folders" for n in s.entry.names)
    if len(set(by_folder.values()) - {None}) < 2:
        by_folder = {}
    names: list[Sequence[str | None]] = []
    for shard, table in zip(shards, tables, strict=True):
        own = shard.entry.names
        names.append(
            {"numbers": table, "names": own}.get(shard.entry.labels, [by_folder.get(n) for n in own])
        )
    if all(s.entry.labels == "numbers" and t == tables[0] for s, t in zip(shards, tables, strict=True)):
        return tables[0], stored
    if not (by_folder or any(tables) or any(shard.entry.labels == "names" for shard in shards)):
        numbered = [shard.entry.labels == "numbers" for shard in shards]
        return [], np.where(np.repeat(numbered, [shard.entry.samples for shard in shards]), stored, -1)
    # Bare numbers among named classes are kept apart, as classes of their own.
    names = [
        [str(n) for n in range(int(s.columns["label"].max(initial=-1)) + 1)]
        if s.entry.labels == "numbers" and not own
        else own
        for s, own in zip(shards, names, strict=True)
    ]
    classes = ordered(name for own in names for name in own if name is not None)
    numbers: dict[str | None, int] = {name: number for number, name in enumerate(classes)}
    labels = [
        np.array([*(numbers.get(name, -1) for name in own), -1], np.int32)[shard.columns["label"]]
        for shard, own in zip(shards, names, strict=True)
    ]
    return classes, np.concatenate(labels)
