"""The trunks, by name."""

from collections.abc import Callable, Iterator
from typing import Any

from torch import Tensor, nn
from torchvision.models import resnet
from torchvision.ops import Conv2dNormActivation

from .alexnet import AlexNet
from .trunk import Trunk, UnknownTrunk, import_timm
from .vit import Vit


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
        self.width = stock.inplanes
        _guard_strided_convolutions(self)

    def maps(self, images: Tensor) -> Iterator[Tensor]:
        x = self.relu(self.bn1(self.conv1(images)))
        yield x
        x = self.maxpool(x)
        for stage in self.layer1, self.layer2, self.layer3, self.layer4:
            x = stage(x)
            yield x


class _Doubled(resnet.ResNet):
    """Every width doubled, the stem's and the outputs' too, unlike torchvision's `wide_resnet50_2`."""

    def _make_layer(self, block: Any, planes: int, *arguments: Any, **options: Any) -> nn.Sequential:
        if planes == 64:
            self.inplanes = 128
            self.conv1, self.bn1 = nn.Conv2d(3, 128, 7, 2, 3, bias=False), nn.BatchNorm2d(128)
        return super()._make_layer(block, 2 * planes, *arguments, **options)


class TimmTrunk(Trunk):
    """Any of timm's models, as far as its own pooled output."""

    layers = ("last",)

    def __init__(self, name: str, pretrained: bool) -> None:
        super().__init__()
        timm = import_timm()
        if ":" in name or not timm.is_model(name):  # a prefix would fetch a model's definition from elsewhere
            raise UnknownTrunk(f"timm has no model {name!r}. `timm.list_models()` lists them.")
        any_size = (
            {"dynamic_img_size": True} if name.startswith(("vit_", "deit")) else {}
        )  # tiles are smaller
        model: Any = timm.create_model(name, pretrained, num_classes=0, **any_size)
        self.model, self.width, self.size = (
            model,
            model.head_hidden_size,
            model.pretrained_cfg["input_size"][-1],
        )
        _guard_strided_convolutions(self)

    def maps(self, images: Tensor) -> Iterator[Tensor]:
        yield self.model(images)[..., None, None]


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
    "resnet50-c2x": lambda: ResNet(_Doubled(resnet.Bottleneck, [3, 4, 6, 3])),
    "alexnet": lambda: AlexNet(stride=4),
    "alexnet-cfn": lambda: AlexNet(stride=2),
    "deit-tiny": lambda: Vit(192, heads=3),
    "deit-small": lambda: Vit(384, heads=6),
    "deit-base": lambda: Vit(768, heads=12),
    "deit-micro": lambda: Vit(96, heads=3, depth=4, size=48, patch=8),  # for CPUs
    "small": SmallTrunk,
}


def make_trunk(name: str, pretrained: bool = False) -> Trunk:
    """Only timm's can be `pretrained`."""
    if name.startswith("timm:"):
        return TimmTrunk(name.removeprefix("timm:"), pretrained)
    if name not in TRUNKS:
        raise UnknownTrunk(f"There is no trunk {name!r}. Choose one of {', '.join(TRUNKS)}, or timm:NAME.")
    return TRUNKS[name]()
