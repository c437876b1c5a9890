"""A run's results, as JSON and as Markdown."""

from collections.abc import Iterable, Iterator
from dataclasses import dataclass
from typing import Any

from ninefold.train.step import dtype_for

from . import machine, rows
from .loaders import RAW_MAX_SIDE
from .runner import Result
from .targets import PER_CORE, RATE, Verdict, verdicts
from .timing import METHOD
from .training import recipe_for
from .work import BANK_ROWS, Setup

BUSY = 0.25  # cores in use by other programs, from which a table says so
COLUMNS = {
    RATE: ("Images/s", "{:,.1f}"),
    "cpu_ms_per_image": ("CPU ms/image", "{:.2f}"),
    "wall_ms_per_image": ("Wall ms/image", "{:.2f}"),
    "ms_per_call": ("ms/step", "{:,.2f}"),
    "megapixels_per_second": ("Mpixel/s", "{:,.2f}"),
    "gigabytes_per_second": ("GB/s", "{:,.2f}"),
    "data_wait": ("Data wait", "{:.1%}"),
    "spread": ("Spread", "{:.0%}"),
}


@dataclass(frozen=True)
class Layout:
    title: str
    caption: str
    columns: tuple[str, ...]
    speed: str  # the figure whose ratios are shown
    baselines: tuple[str, ...]  # a row is held against the first of these that comes at or after it
    ratio: str


def _layouts(setup: Setup) -> dict[str, Layout]:
    recipe = recipe_for(setup)
    where = "On the GPU, with all cores." if setup.on_gpu else "Pinned to one core."
    precision = str(dtype_for(recipe.precision, setup.device)).removeprefix("torch.")
    return {
        "loaders": Layout(
            "Loaders",
            f"{where} One 224 px view and nine 64 px tiles, each with its own colour jitter, greyscale, "
            f"flip and normalisation, in float32; batches of {rows.loader_batch(setup)}; raw caches capped "
            f"at {RAW_MAX_SIDE} px.",
            (RATE, "cpu_ms_per_image", "wall_ms_per_image"),
            RATE if setup.on_gpu else PER_CORE,
            (rows.DALI,),
            "Over stock DALI" if setup.on_gpu else "Over stock DALI, per core",
        ),
        "methods": Layout(
            "Each method's views",
            "Pinned to one core. The full recipe's views, in float32.",
            ("cpu_ms_per_image",),
            PER_CORE,
            tuple(rows.for_recipe(rows.PILLOW, name) for name in rows.METHOD_RECIPES),
            "Over Pillow + torchvision, per core",
        ),
        "nce": Layout(
            "The NCE step",
            f"{where} Both terms forward and backward, then the update of a bank of {BANK_ROWS:,} x 128; "
            "32,000 negatives.",
            ("ms_per_call",),
            RATE,
            tuple(rows.at(rows.GATHER, size) for size in rows.NCE_BATCHES),
            "Over the gather",
        ),
        "training": Layout(
            "Training",
            f"All cores; {recipe.model.trunk}, batch {recipe.batch_size} in micro-batches of "
            f"{min(recipe.micro_batch, recipe.batch_size)}, {precision}, a bank of {BANK_ROWS:,} rows, "
            f"{recipe.method.negatives:,} negatives. VISSL-style is a per-sample gather, AMP, plain SGD and "
            "channels-last, never compiled.",
            (RATE, "megapixels_per_second", "data_wait"),
            RATE,
            (rows.behind(rows.DALI),),
            "Over VISSL-style behind DALI",
        ),
        "render": Layout(
            "Render",
            f"{where} Bytes moved are each pixel's bytes read once and its values written once.",
            ("gigabytes_per_second",),
            "gigabytes_per_second",
            (rows.COPY,),
            "Over the copy",
        ),
    }


def _table(head: list[str], lines: Iterable[list[str]]) -> str:
    cells = [head, ["---"] * len(head), *lines]
    return "\n".join("| " + " | ".join(cell.replace("|", "\\|") for cell in line) + " |" for line in cells)


def _lines(layout: Layout, results: list[Result]) -> Iterator[list[str]]:
    speeds = {result.row.name: result.figures.get(layout.speed) for result in results}
    names = list(speeds)
    for place, result in enumerate(results):
        later = (name for name in names[place:] if name in layout.baselines)
        own, baseline = speeds[result.row.name], speeds[next(later, layout.baselines[-1])]
        figures = [
            COLUMNS[column][1].format(result.figures[column]) if column in result.figures else ""
            for column in (*layout.columns, "spread")
        ]
        note = result.row.note if result.status == "ok" else f"**{result.status}**: {result.reason}"
        yield [result.row.name, *figures, f"{own / baseline:.2f}x" if own and baseline else "", note]


def _verdict_line(verdict: Verdict) -> list[str]:
    target, notes = verdict.target, []
    bounds = {"at least": target.least, "at most": target.most}
    wanted = "".join(f"{word} {target.form.format(x)}" for word, x in bounds.items() if x is not None)
    if len(target.against) > 1:
        notes.append(f"against {verdict.best}")
    if verdict.absent:
        notes.append(f"{len(verdict.absent)} of {len(target.against)} peers not measured")
    met = {True: "met", False: "**missed**", None: ""}[verdict.met]
    return [target.text, target.form.format(verdict.value), wanted, met, "; ".join(notes)]


def as_markdown(results: list[Result], setup: Setup, data: str) -> str:
    versions = ", ".join(f"{name} {version}" for name, version in machine.versions().items())
    facts = {"Hardware": machine.hardware(setup), "Versions": versions, "Data": data}
    parts = ["# Benchmarks", "\n".join(f"- {name}: {fact}." for name, fact in facts.items()), METHOD]
    for table, layout in _layouts(setup).items():
        if own := [result for result in results if result.row.table == table]:
            head = ["", *(COLUMNS[name][0] for name in (*layout.columns, "spread")), layout.ratio, "Note"]
            parts += [f"## {layout.title}", layout.caption, _table(head, _lines(layout, own))]
            if (others := max(result.figures.get("other_cores", 0) for result in own)) >= BUSY:
                parts.append(f"**Other programs used up to {others:.1f} cores, which may skew wall times.**")
    if lines := [_verdict_line(verdict) for verdict in verdicts(results, setup.on_gpu)]:
        parts += ["## Targets", _table(["", "Measured", "Target", "Result", "Note"], lines)]
    return "\n\n".join(parts)


def as_json(results: list[Result], setup: Setup, data: str) -> dict[str, Any]:
    return {
        "hardware": machine.hardware(setup),
        "versions": machine.versions(),
        "data": data,
        "method": METHOD,
        "tables": {table: layout.caption for table, layout in _layouts(setup).items()},
        "rows": [
            {"table": one.row.table, "name": one.row.name, "note": one.row.note}
            | {"status": one.status, "reason": one.reason, **one.figures}
            for one in results
        ],
        "targets": [
            {"name": one.target.text, "value": one.value, "least": one.target.least, "most": one.target.most}
            | {"met": one.met, "against": one.best, "not_measured": one.absent}
            for one in verdicts(results, setup.on_gpu)
        ],
    }
