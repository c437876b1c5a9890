"""Places205's layout: lists of files and class numbers, apart from the images."""

from pathlib import Path

from ...shards import NinefoldError
from ...shards.labels import read_table
from ...shards.names import is_image
from .listed import Entry, Listed, first_folder

IMAGES = "data/vision/torralba/deeplearning/images256"


def find(path: Path, training: bool) -> Path | None:
    if path.is_file():
        return path if path.name.endswith("_places205.csv") else None
    name = f"{'train' if training else 'val'}_places205.csv"
    return next(
        (file for folder in ("", "trainvalsplit_places205") if (file := path / folder / name).exists()), None
    )


def read(file: Path) -> Listed:
    if not (rows := read_table(file, is_image)):
        raise NinefoldError(f"{file} names no images.")
    parts = IMAGES, f"imagesPlaces205_resize/{IMAGES}", "images256"
    homes = (home / part for part in parts for home in (file.parent.parent, file.parent))
    folder = first_folder(homes, rows[0].file.lstrip("/"), file)
    entries = [
        Entry(folder, row.file.lstrip("/"), None if row.label is None else str(row.label)) for row in rows
    ]
    return Listed(
        entries, sorted({entry.note for entry in entries} - {None}, key=lambda name: (len(name), name))
    )
