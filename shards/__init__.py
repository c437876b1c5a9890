"""Bytes at rest: build shards, index them, and read sample i."""

from .builder import build
from .dataset import Dataset
from .errors import BadImage, NinefoldError, ShardError
from .images import Kind
from .locate import Data, open_dataset
from .work import Progress

__all__ = [
    "BadImage",
    "Data",
    "Dataset",
    "Kind",
    "NinefoldError",
    "Progress",
    "ShardError",
    "build",
    "open_dataset",
]
