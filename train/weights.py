"""What a MODEL argument names: a run, `RUN@EPOCH`, a weights file, `timm:NAME` or `random:TRUNK`."""

import json
import re
from dataclasses import dataclass, field, replace
from functools import cached_property
from pathlib import Path
from typing import Any

import torch
from safetensors import SafetensorError
from safetensors.torch import load_file
from torch import Tensor
from xxhash import xxh3_64

from ..models import Trunk, UnknownTrunk, make_trunk
from ..shards import NinefoldError
from . import checkpoints, storage

STOCK = ("resnet18", "resnet50", "small")  # the trunks that torchvision's own classes can hold


@dataclass(frozen=True)
class Model:
    name: str  # of the trunk
    trunk: Trunk
    size: int  # the image side to evaluate at
    recipe: dict[str, Any] = field(default_factory=dict)  # dotted keys, where we trained it
    step: int | None = None
    samples: int | None = None  # in the data that we trained it on
    run: Path | None = None  # the run folder that it is from
    source: str = ""  # the MODEL argument

    @cached_property
    def digest(self) -> str:
        """Of the trunk's weights."""
        digest = xxh3_64()
        for _, weight in sorted(self.trunk.state_dict().items()):
            digest.update(weight.cpu().contiguous().view(-1).view(torch.uint8).numpy())
        return digest.hexdigest()


def snapshot_path(run: Path, epoch: int) -> Path:
    return run / "snapshots" / f"epoch-{epoch:04d}.pt"


def card_path(weights: Path) -> Path:
    """Where an exported file's preprocessing is recorded."""
    return weights.with_name(weights.name + ".json")


def load_model(model: str | Path) -> Model:
    """Every weight of the trunk is loaded, or the file is refused."""
    return replace(_load(model), source=str(model))


def _load(model: str | Path) -> Model:
    text, path = str(model), Path(model).expanduser()
    if text.startswith(("random:", "timm:")):
        name = text.removeprefix("random:")
        trunk = seeded_trunk(name, pretrained=name == text)
        return Model(name, trunk, trunk.size)
    if not path.exists() and (match := re.fullmatch(r"(.+)@(\d+)", str(path))):
        path = snapshot_path(Path(match[1]), int(match[2]))
        if not path.exists():
            epochs = ", ".join(str(int(found.stem[6:])) for found in sorted(path.parent.glob("epoch-*.pt")))
            raise NinefoldError(
                f"{match[1]} has no snapshot of epoch {match[2]}. It has: {epochs or 'none'}."
            )
    if (path / "state.pt").is_file():
        path = path / "state.pt"
    if path.is_dir():
        if not (found := checkpoints.newest(path, with_memory=False)):
            raise NinefoldError(
                f"{path} has no checkpoint. Give the folder that `ninefold pretrain --out` wrote."
            )
        return _from_content(found[0], path)
    if not path.is_file():
        raise NinefoldError(
            f"{model} does not exist. MODEL is a run folder, RUN@EPOCH, a weights file, timm:NAME or random:TRUNK."
        )
    try:
        return _from_content(load_file(path) if path.suffix == ".safetensors" else storage.load(path), path)
    except SafetensorError as error:
        raise NinefoldError(f"{path} is not a whole safetensors file: {error}.") from error


def new_trunk(name: str, pretrained: bool = False) -> Trunk:
    try:
        return make_trunk(name, pretrained)
    except UnknownTrunk as error:
        raise NinefoldError(str(error)) from error


def seeded_trunk(name: str, pretrained: bool = False) -> Trunk:
    """Unless pretrained, with the weights that a run with seed 0 starts from."""
    with torch.random.fork_rng(devices=[]):
        torch.default_generator.manual_seed(0)
        return new_trunk(name, pretrained)


def _from_content(content: Any, path: Path) -> Model:
    if isinstance(content, dict) and "ninefold" in content:
        recipe, network = content["recipe"], content["network"]
        weights = {
            key.removeprefix("trunk."): value for key, value in network.items() if key.startswith("trunk.")
        }
        return Model(
            *_recognise(weights, path, (recipe["model.trunk"],)),
            recipe["views.size"],
            recipe,
            content["step"],
            content["samples"],
            next((up for up in (path, *path.parents[:3]) if (up / "metrics.jsonl").is_file()), None),
        )
    if not isinstance(content, dict) or not all(isinstance(value, Tensor) for value in content.values()):
        raise NinefoldError(
            f"{path} is not a flat dictionary of tensors, as `torch.save(model.state_dict())` writes."
        )
    name, trunk = _recognise(
        {key: value for key, value in content.items() if not key.startswith("fc.")}, path, STOCK
    )
    try:
        size = (
            int(json.loads(card_path(path).read_bytes())["preprocessing"]["crop"])
            if card_path(path).exists()
            else trunk.size
        )
    except (ValueError, LookupError, TypeError) as error:
        raise NinefoldError(
            f"{card_path(path)} does not give preprocessing.crop. Mend it or remove it."
        ) from error
    return Model(name, trunk, size)


def _recognise(weights: dict[str, Tensor], path: Path, names: tuple[str, ...]) -> tuple[str, Trunk]:
    def shapes(tensors: dict[str, Tensor]) -> set[tuple[str, tuple[int, ...]]]:
        # A file may lack these: no result depends on the counter, and the other has a default.
        optional = "num_batches_tracked", "renormalise"
        return {(key, tuple(x.shape)) for key, x in tensors.items() if not key.endswith(optional)}

    with torch.device("meta"):
        known = {name: shapes(new_trunk(name).state_dict()) for name in names}
    given = shapes(weights)
    name = min(known, key=lambda name: len(known[name] ^ given) / len(known[name] | given))
    if known[name] != given:
        missing, extra = (
            sorted(key for key, _ in keys) for keys in (known[name] - given, given - known[name])
        )
        raise NinefoldError(
            f"The keys and shapes of {path} match no trunk ({', '.join(names)}). Beside {name}, it lacks "
            f"{len(missing)} {missing[:2]} and adds {len(extra)} {extra[:2]}."
        )
    trunk = seeded_trunk(name)
    trunk.load_state_dict(dict(weights))
    return name, trunk
