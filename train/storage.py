"""Tensor files: written atomically, and read without running any code from them."""

import pickle
import zipfile
import zlib
from pathlib import Path
from typing import Any

import torch

from ..shards import NinefoldError
from ..shards.files import atomic_write

FORMAT = 1  # of checkpoints and snapshots


class DamagedFile(NinefoldError):
    pass


def save(content: object, path: Path) -> None:
    with atomic_write(path) as file:
        torch.save(content, file)


def load(path: Path) -> Any:
    """The tensors map the file, so loading takes no memory of its own."""
    try:
        # torch does not check the archive's checksums, and would load a flipped bit as a weight.
        if zipped := zipfile.is_zipfile(path):
            with zipfile.ZipFile(path) as archive:
                if member := archive.testzip():
                    raise DamagedFile(f"{path} is damaged: the checksum of {member} is wrong.")
        content = torch.load(path, map_location="cpu", weights_only=True, mmap=zipped)
    except pickle.UnpicklingError as error:
        raise DamagedFile(
            f"{path} is damaged, or holds more than tensors and plain values. It is not run."
        ) from error
    except FileNotFoundError as error:
        raise DamagedFile(f"{path} is missing.") from error
    except (zipfile.BadZipFile, zlib.error, RuntimeError, EOFError, ValueError, LookupError) as error:
        raise DamagedFile(f"{path} is cut short, damaged, or not a file of weights.") from error
    if isinstance(content, dict) and isinstance(version := content.get("ninefold"), int) and version > FORMAT:
        raise NinefoldError(
            f"{path} has format {version}, and this ninefold reads up to {FORMAT}. Upgrade ninefold."
        )
    return content
