"""A trunk as a file that stock torchvision loads, with a card that says how to feed it."""

import json
from pathlib import Path

import torch

from ..models.resnet import ResNet
from ..models.trunks import SmallTrunk
from ..pipelines import EvalView
from ..pipelines.plan import MEAN, STD
from ..shards import NinefoldError
from ..shards.files import atomic_write
from ..train import Model, storage
from ..train.config import shareable
from ..train.weights import STOCK, card_path

FORMATS = ("torchvision",)
_UPRIGHT_RGB = """def upright_rgb(image):
    image = ImageOps.exif_transpose(image).convert("RGBA")
    return Image.alpha_composite(Image.new("RGBA", image.size, "white"), image).convert("RGB")"""


def loading_code(model: Model, file_name: str) -> str:
    """Python that defines `model` and `preprocess` without ninefold."""
    view, load = EvalView(model.size), f"model.load_state_dict(torch.load({file_name!r}, weights_only=True))"
    if isinstance(model.trunk, ResNet):
        build = [f"model = torchvision.models.{model.name}()", load, "model.fc = torch.nn.Identity()"]
    else:
        build = [
            f"shape = {SmallTrunk.shape}",
            "blocks = [torchvision.ops.Conv2dNormActivation(a, b, stride=s) for a, b, s in shape]",
            "model = torch.nn.Sequential()",
            "model.features = torch.nn.Sequential(*blocks, torch.nn.AdaptiveAvgPool2d(1), torch.nn.Flatten())",
            load,
        ]
    steps = f"T.Resize({view.resize}), T.CenterCrop({view.size}), T.ToTensor(), T.Normalize({MEAN}, {STD})"
    imports = "import torch, torchvision, torchvision.transforms as T\nfrom PIL import Image, ImageOps"
    return "\n".join(
        [imports, *build, "model.eval()", _UPRIGHT_RGB, f"preprocess = T.Compose([upright_rgb, {steps}])"]
    )


def export(model: Model, out: Path, format: str = "torchvision") -> Path:
    """Writes the weights to `out` and the card beside them. Returns the card's path."""
    if format not in FORMATS:
        raise NinefoldError(f"There is no export format {format!r}. Choose from {', '.join(FORMATS)}.")
    if out.suffix.lower() in (".safetensors", ".onnx", ".json"):
        raise NinefoldError(
            f"--out is {out}, but the {format} format is a torch file. End it in .pt or .pth."
        )
    if model.name not in STOCK:
        raise NinefoldError(
            f"torchvision has no class for {model.name}; it can hold {', '.join(STOCK)}. In Python, "
            "`ninefold.train.load_model(RUN).trunk` is the trunk as a module."
        )
    weights = {key: value.contiguous() for key, value in model.trunk.state_dict().items()}
    if isinstance(model.trunk, ResNet):
        # An untrained classifier, so that the stock model loads the file strictly.
        weights |= {"fc.weight": torch.zeros(1000, model.trunk.width), "fc.bias": torch.zeros(1000)}
    card = {
        "trunk": model.name,
        "features": model.trunk.width,
        "preprocessing": {
            "channels": "RGB",
            "exif_orientation": "applied",
            "transparency": "over white",
            "resize_shorter_side": EvalView(model.size).resize,
            "interpolation": "bilinear",
            "antialias": True,
            "crop": model.size,
            "range": [0, 1],
            "mean": MEAN,
            "std": STD,
        },
        "load": loading_code(model, out.name).splitlines(),
        "step": model.step,
        "recipe": shareable(model.recipe),
    }
    storage.save(weights, out)
    with atomic_write(card_path(out)) as file:
        file.write(json.dumps(card, indent=2).encode() + b"\n")
    return card_path(out)
