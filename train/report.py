"""`report.html`: one self-contained page. It holds no images, file names or paths, so it is safe to share."""

import io
import statistics
from html import escape
from pathlib import Path
from typing import Any

import numpy as np

from ..pipelines import Loader
from ..shards.files import atomic_write
from ..shards.machine import new_figure
from .config import flatten, shareable
from .ranks import Ranks
from .recipe import Recipe

MOST_POINTS = 1000
_STYLE = """
body { font: 15px/1.5 system-ui, sans-serif; color: #1c2430; max-width: 62rem; margin: 2rem auto; padding: 0 1rem }
h1 { margin-bottom: 0 } h1 + p { margin-top: 0; color: #5a6575 }
dl { display: flex; flex-wrap: wrap; gap: .75rem }
dl div { flex: 1 1 6.5rem; background: #f1f4f8; padding: .6rem .9rem }
dt { color: #5a6575; font-size: .85rem } dd { margin: 0; font-size: 1.4rem; font-weight: 600 }
svg { width: 100%; height: auto } summary { cursor: pointer; font-weight: 600 }
td { padding: .1rem 1.5rem .1rem 0; font-family: ui-monospace, monospace; font-size: .85rem }
"""


def _series(rows: list[dict[str, Any]], key: str) -> np.ndarray:
    """(2, points): epochs and values. A long run is averaged down, so that the page stays small."""
    points = np.array([(row["epoch"], row[key]) for row in rows if key in row]).reshape(-1, 2)
    if len(points) > MOST_POINTS:
        points = np.stack([part.mean(0) for part in np.array_split(points, MOST_POINTS)])
    return points.T


def _charts(rows: list[dict[str, Any]]) -> str:
    figure = new_figure(figsize=(10, 6))
    figure.subplots_adjust(0.07, 0.08, 0.99, 0.95, wspace=0.2, hspace=0.4)
    panels = ("Loss", "loss", 1), ("k-NN top-1 (%)", "knn_top1", 1)
    speeds = ("Images a second", "images_per_second", 1), ("Data wait (% of the time)", "data_wait", 100)
    for axes, (title, key, scale) in zip(figure.subplots(2, 2).flat, panels + speeds, strict=True):
        epochs, values = _series(rows, key)
        axes.plot(
            epochs, values * scale, color="#2563c9", marker="o" if len(values) < 30 else None, markersize=4
        )
        axes.set_title(title, loc="left", fontsize=11, fontweight="bold")
        axes.set_xlabel("epoch")
        axes.set_xlim(left=0)
        axes.spines[["top", "right"]].set_visible(False)
        axes.grid(alpha=0.25)
        if (title, key, scale) in speeds:
            axes.set_ylim(0, max(1.1 * scale * values.max(initial=0), 5))
        elif key == "knn_top1" and not len(values):
            axes.text(0.5, 0.5, "Train with --val to follow this.", ha="center", transform=axes.transAxes)
        elif key == "knn_top1":
            for untrained in _series(rows, "knn_top1_untrained")[1]:
                axes.axhline(untrained, color="#8a94a3", linestyle="--")
                axes.annotate(
                    "before training",
                    (0.99, untrained),
                    xycoords=("axes fraction", "data"),
                    ha="right",
                    va="bottom",
                )
    svg = io.StringIO()
    figure.savefig(svg, format="svg", metadata=dict.fromkeys(["Creator", "Date", "Format", "Type"]))
    return svg.getvalue()[svg.getvalue().index("<svg") :]


def write_report(
    path: Path, rows: list[dict[str, Any]], recipe: Recipe, loader: Loader, ranks: Ranks
) -> None:
    cards = {}
    if rows:
        cards["Epoch"] = f"{rows[-1]['epoch']:.4g} of {recipe.epochs}"
        cards["Loss"] = f"{rows[-1]['loss']:.3f}"
        if "accuracy" in rows[-1]:
            cards["Task accuracy"] = f"{rows[-1]['accuracy']:.1f}%"
        if scores := [row["knn_top1"] for row in rows if "knn_top1" in row]:
            cards["k-NN top-1"] = f"{scores[-1]:.1f}%"
        cards["Images a second"] = f"{statistics.median(row['images_per_second'] for row in rows):,.0f}"
        cards["Data wait"] = f"{statistics.median(row['data_wait'] for row in rows):.1%}"
        cards["Bad samples"] = f"{rows[-1]['bad_samples']:,}"
    settings = shareable(flatten(recipe))
    summary = (
        f"{recipe.model.trunk} trunk, {len(loader.dataset):,} images, {ranks}, "
        f"{loader.settings.backend} backend. Speed and data wait are medians."
    )
    page = f"""<!doctype html>
<html lang="en">
<meta charset="utf-8"><meta name="viewport" content="width=device-width, initial-scale=1">
<title>ninefold: {escape(recipe.method.name)}</title><style>{_STYLE}</style>
<h1>Pretraining: {escape(recipe.method.name)}</h1><p>{escape(summary)}</p>
<dl>{"".join(f"<div><dt>{name}</dt><dd>{value}</dd></div>" for name, value in cards.items())}</dl>
{_charts(rows)}
<details><summary>Settings</summary><table>
{"".join(f"<tr><td>{key}</td><td>{escape(str(value))}</td></tr>" for key, value in settings.items())}
</table></details>
</html>
"""
    with atomic_write(path) as file:
        file.write(page.encode())
