"""Whole training steps: ours, a VISSL-style one behind any loader, and a supervised one for scale."""

from collections.abc import Callable, Iterator
from dataclasses import replace
from itertools import count
from typing import Any

import torch
from torch import nn

from ninefold.models import TRUNKS
from ninefold.pipelines import Batch, Loader
from ninefold.shards import open_dataset
from ninefold.train.config import load_recipe
from ninefold.train.meter import Stopwatch
from ninefold.train.ranks import Ranks
from ninefold.train.recipe import Recipe
from ninefold.train.setup import build_loader, build_step
from ninefold.train.step import dtype_for

from .loaders import Source
from .peers.vissl import GatherStep
from .work import BANK_ROWS, FOREVER, RATE, Feed, Setup, Work

# A batch is one forward pass, as in VISSL, so that both sides take as many optimiser steps.
ON_GPU = (f"batch_size={Recipe.micro_batch}",)
ON_CPU = ("batch_size=8", "model.trunk=resnet18")
CLASSES = 1000


def recipe_for(setup: Setup, name: str = "pirl", overrides: tuple[str, ...] = ()) -> Recipe:
    return load_recipe(name, [*(ON_GPU if setup.on_gpu else ON_CPU), *setup.overrides, *overrides])


def _ours(setup: Setup, recipe: Recipe) -> tuple[Loader, Callable[[Batch], None]]:
    ranks, numbers = Ranks(setup.device), count()
    loader = build_loader(recipe, open_dataset(setup.shards), ranks)
    step = build_step(recipe, loader, ranks, samples=BANK_ROWS)
    step.method.prepare(loader, ranks, recipe.micro_batch, pretrained=False)
    return loader, lambda batch: step(batch, next(numbers), RATE)


def _fed(setup: Setup, step: Callable[[Any], None], feed: Feed, batch_size: int) -> Work:
    waiting = Stopwatch(setup.device)

    def call() -> None:
        with waiting.running():
            batch = next(feed.batches)
        step(batch)

    return Work(call, batch_size, feed, waiting)


def step_alone(setup: Setup, name: str = "pirl", overrides: tuple[str, ...] = ()) -> Work:
    recipe = recipe_for(setup, name, overrides)
    loader, step = _ours(setup, recipe)
    (batch,) = loader.batches(0, 1)
    pixels = sum(view.numel() for view in batch.views.values()) // 3
    return Work(lambda: step(batch), len(batch), amounts={"megapixels": pixels / 1e6})


def end_to_end(setup: Setup) -> Work:
    recipe = recipe_for(setup)
    loader, step = _ours(setup, recipe)
    batches: Iterator[Any] = loader.batches(0, FOREVER)
    work = _fed(setup, step, Feed(batches, recipe.loader.prefetch), recipe.batch_size)
    return replace(work, detail=f"the `{loader.settings.backend}` backend")


def behind(setup: Setup, source: Source) -> Work:
    recipe = recipe_for(setup)
    feed = source(setup, recipe.batch_size)
    return _fed(setup, GatherStep(recipe, BANK_ROWS, setup.device), feed, recipe.batch_size)


def supervised(setup: Setup) -> Work:
    """The same trunk, precision, layout, optimiser and compiler as our step, on about as many pixels."""
    recipe, device = recipe_for(setup), setup.device
    torch.backends.cudnn.benchmark = True
    trunk, dtype = TRUNKS[recipe.model.trunk](), dtype_for(recipe.precision, device)
    network = nn.Sequential(trunk, nn.Linear(trunk.width, CLASSES))
    network.to(device, memory_format=torch.channels_last)  # type: ignore[call-overload]
    settings, size, side = recipe.optimizer, 2 * recipe.batch_size, recipe.views.size
    optimizer = torch.optim.SGD(
        network.parameters(), RATE, settings.momentum, weight_decay=settings.weight_decay, fused=True
    )
    compiled = setup.on_gpu if recipe.compile is None else recipe.compile
    forward = torch.compile(network, dynamic=False) if compiled else network
    images = torch.randn(size, side, side, 3, device=device, dtype=dtype).movedim(-1, 1)
    labels = torch.randint(CLASSES, (size,), device=device)

    def step() -> None:
        optimizer.zero_grad()
        with torch.autocast(device.type, torch.bfloat16, enabled=dtype == torch.bfloat16):
            loss = nn.functional.cross_entropy(forward(images), labels)
        loss.backward()
        optimizer.step()

    return Work(step, size, amounts={"megapixels": size * side**2 / 1e6})
