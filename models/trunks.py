"""Trunks: images in, one pooled vector out."""

from collections.abc import Callable, Iterator

from torch import Tensor, nn
from torchvision.models import resnet
from torchvision.ops import Conv2dNormActivation


class Trunk(nn.Module):
    width: int  # of the pooled output
    layers: tuple[str, ...]  # the names of the maps that `maps` yields
    size: int  # the image side that it is meant for

    def maps(self, images: Tensor) -> Iterator[Tensor]:
        """(B, 3, H, W) -> each layer's (B, C, h, w), computed only as far as they are taken."""
        raise NotImplementedError

    def forward(self, images: Tensor, layer: str | None = None) -> Tensor:
        """(B, 3, H, W) -> (B, C): the average over space of `layer`, by default the last."""
        maps = self.maps(images)
        for _ in range(self.layers.index(layer or self.layers[-1])):
            next(maps)
        return nn.functional.adaptive_avg_pool2d(next(maps), 1).flatten(1)


def _pad_single_pixel(_conv: nn.Module, inputs: tuple[Tensor]) -> Tensor:
    return nn.functional.pad(inputs[0], (0, 1, 0, 1)) if inputs[0].shape[-1] == 1 else inputs[0]


def _guard_strided_convolutions(trunk: nn.Module) -> None:
    """On a CPU in bfloat16, torch leaves part of the weight gradient uninitialised when a strided convolution
    gets a 1x1 map, as small tiles make. A row and column of zeros avoids that and changes no result.
    """
    for module in trunk.modules():
        if isinstance(module, nn.Conv2d) and module.stride == (2, 2):
            module.register_forward_pre_hook(_pad_single_pixel)


class ResNet(Trunk):
    """torchvision's ResNet, with its keys and initial weights, less `fc`."""

    layers = ("conv1", "res2", "res3", "res4", "res5")
    size = 224

    def __init__(self, stock: resnet.ResNet) -> None:
        super().__init__()
        self.conv1, self.bn1, self.relu, self.maxpool = stock.conv1, stock.bn1, stock.relu, stock.maxpool
        self.layer1, self.layer2, self.layer3, self.layer4 = (
            stock.layer1,
            stock.layer2,
            stock.layer3,
            stock.layer4,
        )
        self.width = stock.fc.in_features
        _guard_strided_convolutions(self)

    def maps(self, images: Tensor) -> Iterator[Tensor]:
        x = self.relu(self.bn1(self.conv1(images)))
        yield x
        x = self.maxpool(x)
        for stage in self.layer1, self.layer2, self.layer3, self.layer4:
            x = stage(x)
            yield x


class SmallTrunk(Trunk):
    """Six 3x3 convolutions with batch norm, which learn in minutes on a CPU."""

    shape = (
        (3, 32, 2),
        (32, 64, 2),
        (64, 64, 1),
        (64, 128, 2),
        (128, 128, 1),
        (128, 256, 2),
    )  # in, out, stride
    layers = tuple(f"conv{number + 1}" for number in range(len(shape)))
    size = 48

    def __init__(self) -> None:
        super().__init__()
        self.features = nn.Sequential(
            *(Conv2dNormActivation(a, b, stride=stride) for a, b, stride in self.shape)
        )
        self.width = self.shape[-1][1]
        _guard_strided_convolutions(self)

    def maps(self, images: Tensor) -> Iterator[Tensor]:
        for block in self.features:
            images = block(images)
            yield images


TRUNKS: dict[str, Callable[[], Trunk]] = {
    "resnet18": lambda: ResNet(resnet.resnet18()),
    "resnet50": lambda: ResNet(resnet.resnet50()),
    "small": SmallTrunk,
}
