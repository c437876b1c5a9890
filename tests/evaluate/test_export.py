import json
import os

import pytest
import torch
import torchvision
from PIL import Image
from safetensors.torch import save_file
from support import CPU, train

from ninefold.evaluate import FeatureSettings, export, extract
from ninefold.shards import NinefoldError, open_dataset
from ninefold.train import Ranks, load_model


@pytest.mark.parametrize("trunk", ["small", "resnet18"])
def test_the_cards_code_reproduces_our_features_without_ninefold(toy, tmp_path, monkeypatch, trunk):
    train(toy, tmp_path / "run", f"model.trunk={trunk}", "views.size=35", "max_steps=2", "optimizer.lr=0.001")
    model, dataset = load_model(tmp_path / "run"), open_dataset(toy)
    card = json.loads(export(model, tmp_path / "trunk.pt").read_text())
    ours = extract(model.trunk, dataset, FeatureSettings(size=model.size), Ranks(CPU)).values

    monkeypatch.chdir(tmp_path)
    exec("\n".join(card["load"]), scope := {})
    assert "ninefold" not in "".join(card["load"]) and str(tmp_path) not in json.dumps(card)
    images = torch.stack(
        [scope["preprocess"](Image.open(toy.parent / "images" / key)) for key in map(dataset.key, range(48))]
    )
    assert ((scope["model"](images) - ours).norm(dim=1) / ours.norm(dim=1)).max() < 0.01

    again = load_model(tmp_path / "trunk.pt")
    assert (again.name, again.size, card["step"]) == (trunk, 35, 2)
    torch.testing.assert_close(again.trunk.state_dict(), model.trunk.state_dict(), rtol=0, atol=0)


def test_torchvisions_own_files_load(tmp_path):
    weights = torchvision.models.resnet18().state_dict()
    torch.save(
        {key: x for key, x in weights.items() if "tracked" not in key},
        tmp_path / "old.pth",
        _use_new_zipfile_serialization=False,
    )
    save_file(weights, tmp_path / "new.safetensors")
    for name in "old.pth", "new.safetensors":
        assert torch.equal(
            load_model(tmp_path / name).trunk.layer4[1].conv2.weight, weights["layer4.1.conv2.weight"]
        )


class Payload:
    def __init__(self, folder):
        self.folder = str(folder)

    def __reduce__(self):
        return os.mkdir, (self.folder,)


def test_a_file_is_loaded_whole_or_refused_and_never_run(tmp_path):
    weights = load_model("random:small").trunk.state_dict()
    contents = {
        "match no trunk": {f"module.{key}": x for key, x in weights.items()},
        r"lacks 1 \['features.0.0.weight'\]": dict(list(weights.items())[1:]),
        "not a flat dictionary": {"model": weights},
        "It is not run": {"x": Payload(tmp_path / "ran")},
        "Upgrade ninefold": {"ninefold": 99},
    }
    for message, content in contents.items():
        torch.save(content, tmp_path / "w.pt")
        with pytest.raises(NinefoldError, match=message):
            load_model(tmp_path / "w.pt")
    assert not (tmp_path / "ran").exists()


@pytest.mark.parametrize(
    ("name", "message"),
    [
        ("random:vgg", "resnet18"),
        ("nowhere", "does not exist"),
        (".", "no checkpoint"),
        (".@3", "no snapshot of epoch 3"),
    ],
)
def test_a_wrong_model_is_explained(name, message, tmp_path, monkeypatch):
    monkeypatch.chdir(tmp_path)
    with pytest.raises(NinefoldError, match=message):
        load_model(name)
