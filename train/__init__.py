"""One loop, the methods, recipes, checkpoints, ranks and the profiler."""

from .config import load_recipe
from .loop import Result, pretrain
from .ranks import Ranks, join
from .recipe import Recipe
from .weights import Model, load_model

__all__ = ["Model", "Ranks", "Recipe", "Result", "join", "load_model", "load_recipe", "pretrain"]
