"""Every command as a user types it, on a small and a larger input, and the floor that it stands beside."""

import re
import shlex
import shutil
import subprocess
import sys
from collections.abc import Iterator
from dataclasses import dataclass, replace
from functools import cache, partial
from pathlib import Path

from ninefold.shards import open_dataset
from ninefold.train import Ranks, load_recipe, pretrain

from . import corpus
from .runner import Command, Lacking, Row
from .work import Setup

HELP = "`--help`"
HELD_OUT = 32
NINEFOLD = "-m ninefold.cli"
WITHOUT_TORCH = """-c 'import sys; sys.modules["torch"] = None; from ninefold.cli import main; main()'"""
# Collecting garbage is a third of the time that it takes to import torch and leave, so a floor does without.
FLOOR = "import atexit, gc; gc.disable(); atexit.register(gc.freeze); from benchmarks.floors import *; "


@dataclass(frozen=True)
class Size:
    images: int
    steps: int
    trunk: str


SIZES = Size(64, 2, "resnet18"), Size(2048, 40, "resnet50")


@dataclass(frozen=True)
class Files:
    """What `{f.NAME}` stands for in a command. Each is made when it is first named, and is not timed."""

    setup: Setup
    size: Size

    @property
    def out(self) -> Path:
        """An empty folder."""
        shutil.rmtree(folder := self.setup.folder / "out", ignore_errors=True)
        folder.mkdir()
        return folder

    @property
    def photos(self) -> Path:
        return corpus.labelled(self.setup, self.size.images)

    @property
    def shards(self) -> Path:
        return corpus.packed(self.setup, self.size.images)

    @property
    def val(self) -> Path:
        return corpus.packed(self.setup, HELD_OUT)

    @property
    def run(self) -> Path:
        return self._trained("small")

    @property
    def resnet(self) -> Path:
        return self._trained(self.size.trunk)

    def _trained(self, trunk: str) -> Path:
        if not (run := self.setup.folder / f"run-{trunk}").exists():
            recipe = load_recipe("pirl-small", [f"model.trunk={trunk}", "batch_size=8", "max_steps=1"])
            pretrain(recipe, open_dataset(self.val), run, Ranks(self.setup.device))
        return run


@cache
def _words_of_help(command: str) -> set[str]:
    text = subprocess.check_output([sys.executable, *NINEFOLD.split(), command, "--help"], text=True)
    return set(re.findall(r"[\w-]+(?::\w+)?", re.sub(r"-\n\s*", "-", text)))


def _arguments(setup: Setup, line: str, size: Size, choice: tuple[str, str] | None) -> list[str]:
    if choice and choice[1] not in _words_of_help(choice[0]):
        raise Lacking(f"this ninefold's `{choice[0]}` has no `{choice[1]}`")
    return [word.format(f=Files(setup, size)) for word in shlex.split(line)]


def _row(name: str, line: str, size: Size, choice: tuple[str, str] | None = None, **more: object) -> Row:
    return Row("commands", name, Command(partial(_arguments, line=line, size=size, choice=choice)), **more)  # type: ignore[arg-type]


def _ours(name: str, rest: str, size: Size, on: str = "", start: str = NINEFOLD, **more: object) -> Row:
    """`name` is the start of the command line. A task or a format at its end is looked for in the help."""
    command, *words = name.split()
    choice = (command, words[-1]) if command in ("evaluate", "export") else None
    return _row(f"`{name}`{on and ', '}{on}", f"{start} {name} {rest}", size, choice, **more)


def _beside(floor: str, code: str, size: Size, *rows: Row) -> Iterator[Row]:
    name = f"floor: {floor}"
    yield from (replace(row, against=name) for row in rows)
    yield _row(name, shlex.join(["-c", FLOOR + code]), size)


def _once(size: Size) -> Iterator[Row]:
    ours = partial(_ours, size=size)
    yield from _beside("bare Python", "", size, ours("--help", ""), ours("recipes", ""))
    yield from _beside(
        "import torch and torchvision", "import torch, torchvision", size,
        ours("recipes pirl", ""), ours("doctor", "", note="tries every installed backend"),
    )  # fmt: skip


def _on_data(size: Size) -> Iterator[Row]:
    on = f"{size.images:,} images"
    ours = partial(_ours, size=size, on=on)
    yield from _beside(
        f"copy {on} into one file", "copy('{f.photos}', '{f.out}/all')", size,
        ours("shards build", "{f.photos} --out {f.out}"),
    )  # fmt: skip
    yield from _beside(
        f"read {on}", "read('{f.photos}')", size,
        ours("shards index", "{f.shards} --rescan"),
        ours("shards info", "{f.shards}", start=WITHOUT_TORCH, note="decodes up to 256; fails if it imports torch"),
    )  # fmt: skip
    yield from _beside(f"decode {on}", "decode('{f.photos}')", size, ours("shards verify", "{f.shards}"))
    yield from _beside(
        f"decode {on}, and pass them through the `small` trunk",
        f"decode('{{f.photos}}'); passes('small', 48, {size.images})", size,
        ours("preview", "pirl --data {f.shards} --out {f.out}/sheet.png", note="draws 8"),
        ours("embed", "{f.run} --data {f.shards} --out {f.out}/features.npz"),
        ours("evaluate knn", "{f.run} --train {f.shards} --val {f.val}"),
        ours("evaluate pretext", "{f.run} --val {f.shards}"),
    )  # fmt: skip


def _training(size: Size) -> Iterator[Row]:
    steps, batch = size.steps, 64
    ours = partial(_ours, size=size, on=f"{steps} steps")
    small = f"pirl-small --data {{f.shards}} --set batch_size={batch}"
    yield from _beside(
        f"{steps} steps' passes of the `small` trunk, forward and backward",
        f"passes('small', 48, {steps * batch}, True); passes('small', 12, {9 * steps * batch}, True, {9 * batch})",
        size,
        ours("pretrain", f"{small} --out {{f.out}} --set max_steps={steps}"),
        ours("sweep", f"{small} --out {{f.out}} --set max_steps={steps // 2} --set seed=0,1", note="over two runs"),
        ours("demo", f"--out {{f.out}} --steps {steps}", note="also makes data, previews, scores and exports"),
        ours("profile", f"{small} --seconds {steps / 80}", on=f"`--seconds {steps / 80}`"),
    )  # fmt: skip


def _exports(size: Size) -> Iterator[Row]:
    suffixes = {
        "torchvision": "pt",
        "timm": "pt",
        "detectron2": "pkl",
        "safetensors": "safetensors",
        "onnx": "onnx",
    }
    rows = (
        _ours(f"export --format {name}", f"{{f.resnet}} --out {{f.out}}/trunk.{suffix}", size, size.trunk)
        for name, suffix in suffixes.items()
    )
    yield from _beside(
        f"load and save a {size.trunk}", "resave('{f.resnet}', '{f.out}/trunk.pt')", size, *rows
    )


def rows(setup: Setup) -> Iterator[Row]:
    yield from _once(SIZES[0])
    for group in _on_data, _training, _exports:
        for size in SIZES:
            yield from group(size)
