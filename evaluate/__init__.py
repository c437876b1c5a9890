"""What a trunk is worth: features, k-NN, export."""

from .export import export
from .features import FeatureSettings, extract, save_features
from .tasks.knn import KnnSettings, knn, knn_monitor

__all__ = ["FeatureSettings", "KnnSettings", "export", "extract", "knn", "knn_monitor", "save_features"]
