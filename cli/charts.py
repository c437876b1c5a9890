"""The pictures that commands write."""

from pathlib import Path
from typing import Any

from ..shards.errors import NinefoldError
from ..shards.files import atomic_write
from ..shards.machine import new_figure
from .console import err


def picture_format(path: Path) -> str:
    if (kind := path.suffix.lower()[1:]) not in ("png", "svg", "pdf"):
        raise NinefoldError(f"{path} must end in .png, .svg or .pdf.")
    return kind


def photo_format(path: Path) -> str:
    if not (kind := {".png": "PNG", ".jpg": "JPEG", ".jpeg": "JPEG"}.get(path.suffix.lower())):
        raise NinefoldError(f"--out is {path}, but must end in .png or .jpg.")
    return kind


def save_photo(image: Any, path: Path, kind: str) -> None:
    with atomic_write(path) as file:
        image.save(file, kind)
    err.print(f"Wrote {path}")


def _axes(height: float) -> Any:
    axes = new_figure(figsize=(7.5, height), layout="constrained").subplots()
    axes.spines[["top", "right"]].set_visible(False)
    return axes


def _save(axes: Any, path: Path) -> None:
    with atomic_write(path) as file:
        axes.figure.savefig(file, format=picture_format(path), dpi=120)


def save_bars(path: Path, values: dict[str, float], marked: str, title: str) -> None:
    axes = _axes(1 + 0.4 * len(values))
    bars = axes.barh(
        list(values),
        values.values(),
        color=["#d9480f" if name == marked else "#2563c9" for name in values],
        log=True,
    )
    axes.bar_label(bars, fmt="{:,.0f}", padding=3)
    axes.set_xlim(min(values.values()) / 3, max(values.values()) * 2)
    axes.invert_yaxis()
    axes.set_title(title, loc="left")
    _save(axes, path)


def save_lines(
    path: Path, ticks: list[str], lines: dict[str, list[float]], x_label: str, y_label: str
) -> None:
    axes = _axes(4.5)
    for name, values in lines.items():
        axes.plot(values, marker="o", label=name.replace("$", r"\$"))
    axes.set_xticks(range(len(ticks)), ticks, parse_math=False)
    axes.set(xlabel=x_label, ylabel=y_label)
    axes.grid(alpha=0.25)
    if len(lines) > 1:
        axes.legend(frameon=False)
    _save(axes, path)
