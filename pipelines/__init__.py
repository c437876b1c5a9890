"""Shards to batches on the device. Start at `make_loader`."""

from .batch import Batch
from .factory import make_loader, pick_device
from .loader import Loader
from .settings import BACKENDS, LoaderSettings
from .views import EvalView, PirlViews, Views

__all__ = [
    "BACKENDS",
    "Batch",
    "EvalView",
    "Loader",
    "LoaderSettings",
    "PirlViews",
    "Views",
    "make_loader",
    "pick_device",
]
