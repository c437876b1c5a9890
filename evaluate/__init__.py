"""What a trunk is worth: features, transfer tasks, export."""

from .export import export
from .features import FeatureSettings, extract, save_features
from .suite import run_suite
from .tasks import run_task
from .tasks.knn import KnnSettings, knn, knn_monitor

__all__ = [
    "FeatureSettings",
    "KnnSettings",
    "export",
    "extract",
    "knn",
    "knn_monitor",
    "run_suite",
    "run_task",
    "save_features",
]
