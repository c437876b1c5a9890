"""One loop, the methods, recipes, checkpoints, ranks and the profiler."""

from .config import load_recipe
from .loop import Result, pretrain
from .methods import Classifier, Context, Method, MethodSettings, Outcome, register
from .ranks import Ranks, join
from .recipe import Recipe
from .weights import Model, load_model

__all__ = [
    "Classifier",
    "Context",
    "Method",
    "MethodSettings",
    "Model",
    "Outcome",
    "Ranks",
    "Recipe",
    "Result",
    "join",
    "load_model",
    "load_recipe",
    "pretrain",
    "register",
]
