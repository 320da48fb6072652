"""Models by name. The hubs' are tiny ones saved here, with their real preprocessing."""

import importlib.util
import json
from pathlib import Path

import numpy as np
import pytest
import torch
from PIL import Image

from qnorm_cuda.messages import UsageError
from qnorm_cuda.zoo.classifier import Classifier
from qnorm_cuda.zoo.hubs import HUBS
from qnorm_cuda.zoo.model_names import open_model
from qnorm_cuda.zoo.networks import PreActResNet

from .helpers import COLOURS, Colours, quick, save_images, tinted

CPU = torch.device("cpu")
PHOTO = Image.fromarray(np.random.default_rng(0).integers(256, size=(70, 110, 3), dtype=np.uint8))


def check_against(name, network, its_own_input):
    """Noise is added to whole pixel values, and the network gets what its library would give it."""
    classifier = open_model(name, None, CPU)
    pixels = classifier.to_input(PHOTO)
    assert torch.allclose(pixels * 255, (pixels * 255).round(), atol=1e-3)
    assert 0 <= pixels.min() < 0.4 < 0.6 < pixels.max() <= 1

    seen = []
    classifier.network.network.register_forward_pre_hook(lambda _, inputs: seen.extend(inputs))
    ours, theirs = classifier.network(pixels[None]), network.eval()(its_own_input[None])
    assert torch.allclose(seen[0], its_own_input, atol=1e-5)
    assert torch.allclose(*(getattr(out, "logits", out) for out in (ours, theirs)), atol=1e-4)
    return classifier


def test_timm(tmp_path):
    import timm

    network = timm.create_model("test_resnet", num_classes=3)
    config = {"input_size": (3, 32, 32), "crop_pct": 0.8, "interpolation": "bicubic"}
    config |= {"mean": (0.1, 0.5, 0.7), "std": (0.2, 0.3, 0.4)}
    described = {"architecture": "test_resnet", "num_classes": 3, "label_names": COLOURS}
    (tmp_path / "config.json").write_text(json.dumps(described | {"pretrained_cfg": config}))
    torch.save(network.state_dict(), tmp_path / "pytorch_model.bin")
    expected = timm.data.create_transform(**config)(PHOTO)
    assert check_against(f"timm:{tmp_path}", network, expected).classes == COLOURS


def tiny_vit(kind="ViTForImageClassification"):
    import transformers

    config = transformers.ViTConfig(
        image_size=32,
        hidden_size=8,
        intermediate_size=8,
        num_hidden_layers=1,
        num_attention_heads=1,
        id2label=dict(enumerate(COLOURS)),
    )
    return getattr(transformers, kind)(config)


PROCESSORS = {
    "ViT": {"size": {"height": 32, "width": 32}},  # squashes
    "ConvNext": {"size": {"shortest_edge": 32}, "image_std": [0.2, 0.3, 0.4]},  # crops
    "MobileViT": {"size": {"shortest_edge": 36}, "crop_size": 32},  # BGR, and not normalised
}


@pytest.mark.parametrize("kind", PROCESSORS)
def test_hugging_face(tmp_path, kind):
    import transformers

    network = tiny_vit()
    processor = getattr(transformers, f"{kind}ImageProcessor")(**PROCESSORS[kind])
    network.save_pretrained(tmp_path)
    processor.save_pretrained(tmp_path)
    expected = processor(PHOTO, return_tensors="pt")["pixel_values"][0]
    classifier = check_against(f"hf:{tmp_path}", network, expected)
    assert classifier.classes == COLOURS
    red = classifier.to_input(Image.new("RGB", (40, 40), "red"))
    assert red[:, 0, 0].tolist() == pytest.approx([1, 0, 0], abs=1e-5)


def test_a_backbone_without_a_classifier_is_refused(tmp_path):
    tiny_vit("ViTModel").save_pretrained(tmp_path)
    with pytest.raises(UsageError, match=r"no weights for 'classifier\.bias'"):
        open_model(f"hf:{tmp_path}", None, CPU)


@pytest.fixture
def shufflenet_file(tmp_path, monkeypatch):
    """Where torchvision looks before it downloads."""
    from torchvision.models import ShuffleNet_V2_X0_5_Weights

    monkeypatch.setenv("TORCH_HOME", str(tmp_path))
    (tmp_path / "hub/checkpoints").mkdir(parents=True)
    return tmp_path / "hub/checkpoints" / Path(ShuffleNet_V2_X0_5_Weights.DEFAULT.url).name


def test_torchvision(shufflenet_file):
    from torchvision import models

    network = models.shufflenet_v2_x0_5()
    torch.save(network.state_dict(), shufflenet_file)
    expected = models.ShuffleNet_V2_X0_5_Weights.DEFAULT.transforms()(PHOTO)
    assert check_against("torchvision:shufflenet_v2_x0_5", network, expected).classes[0] == "tench"


def build():
    return PreActResNet((2,), 1)


def test_a_checkpoint_goes_to_channels_last_and_a_factory_does_not(tmp_path):
    network = build()
    torch.save(network.state_dict(), tmp_path / "a.pth")
    loaded = open_model(tmp_path / "a.pth", None, CPU)
    assert loaded.network.conv1.weight.is_contiguous(memory_format=torch.channels_last)
    assert loaded.fingerprint() == Classifier("", network).fingerprint()
    assert open_model(f"{__name__}:build", None, CPU).network.conv1.weight.is_contiguous()


@pytest.mark.parametrize("flatten", ["reshape", "view"])
def test_a_hubs_network_goes_to_channels_last_if_it_runs_there(monkeypatch, flatten):
    from torchvision.transforms import Compose, Resize, ToTensor

    class Network(torch.nn.Conv2d):
        def forward(self, images):
            return getattr(super().forward(images), flatten)(len(images), -1)

    network, transform = Network(3, 4, 3), Compose([Resize((5, 5)), ToTensor()])
    x = torch.rand(2, 3, 5, 5)
    expected, checksum = network(x), open_model((network, transform), None, CPU).fingerprint()
    monkeypatch.setitem(HUBS, "timm", lambda name: (network, transform, None))
    loaded = open_model("timm:any", None, CPU)
    assert network.weight.is_contiguous() == (flatten == "view")
    assert loaded.fingerprint() == checksum
    torch.testing.assert_close(loaded.network(x), expected)


class Trap:
    def __init__(self, path):
        self.path = path

    def __reduce__(self):
        return Path.touch, (self.path,)


@pytest.mark.parametrize("source", ["file", "timm", "hf", "torchvision"])
def test_loading_never_runs_code_from_a_file(tmp_path, shufflenet_file, source):
    weights, sprung = tmp_path / "pytorch_model.bin", tmp_path / "sprung"
    for path in (weights, shufflenet_file):
        torch.save({"model": Trap(sprung)}, path)
    (tmp_path / "config.json").write_text('{"architecture": "test_resnet"}')
    if source == "hf":
        tiny_vit().config.save_pretrained(tmp_path)
    names = {"file": weights, "torchvision": "torchvision:shufflenet_v2_x0_5"}
    with pytest.raises(UsageError, match=r"could run code|[wW]eights.only"):
        open_model(names.get(source, f"{source}:{tmp_path}"), None, CPU)
    assert not sprung.exists()


@pytest.mark.parametrize(
    ("name", "command"),
    [
        ("timm:resnet18", "pip install timm"),
        ("hf:microsoft/resnet-50", "pip install transformers"),
        ("torchvision:resnet18", "pip install torchvision"),
    ],
)
def test_a_missing_library_names_its_install_command(monkeypatch, name, command):
    monkeypatch.setattr(importlib.util, "find_spec", lambda name: None)
    with pytest.raises(UsageError, match=command):
        open_model(name, None, CPU)


@pytest.mark.parametrize(
    ("name", "cause"),
    [
        ("resnet18", "must be timm:NAME, hf:NAME"),
        ("timm:no_such_net", "could not load timm:no_such_net.*Unknown model"),
        ("torchvision:no_such_net", "no classifier 'no_such_net'"),
        ("torchvision:resnet18.v9", "has the weights IMAGENET1K_V1"),
        ("no_such.module:build", "no module 'no_such.module'"),
        ("tests.evaluation.helpers:build", "has no 'build'"),
        ("tests.evaluation.helpers:COLOURS", "must give a module"),
        ("models/mine.py:build", "in mine.py as mine:function"),
        (".", "folder is given as hf:FOLDER"),
    ],
)
def test_a_bad_name_says_what_is_wrong(name, cause):
    with pytest.raises(UsageError, match=cause):
        open_model(name, None, CPU)


def test_a_users_transform_is_split_around_the_noise(tmp_path):
    """Scaling after the noise is the same as a sharper model."""
    from torchvision import transforms

    transform = transforms.Compose([transforms.ToTensor(), transforms.Normalize(0.5, 0.25)])
    save_images(tmp_path, ["0/a.png", "1/b.png"])
    sharper = Colours()
    sharper.sharpness.data *= 4
    found, expected = quick((Colours(), transform), tmp_path), quick(sharper, tinted(2))
    assert torch.allclose(found.examples["log_value"], expected.examples["log_value"], atol=1e-3)


def test_a_transform_that_cannot_be_split_is_refused():
    from torchvision.transforms import Compose, RandomCrop, ToTensor

    for transform, cause in [
        (Compose([RandomCrop(8), ToTensor()]), "is random"),
        (Compose([ToTensor(), torch.sqrt]), "more to colours than scale and shift"),
        (lambda p: ToTensor()(p) - torch.linspace(0, 0.3, p.width), "than scale and shift"),
        (RandomCrop(8), r"to a \(C, H, W\) tensor"),
    ]:
        with pytest.raises(UsageError, match=cause):
            open_model((Colours(), transform), None, CPU)


def test_a_grey_network_gets_grey_pictures():
    from torchvision.transforms import ToTensor

    classifier = open_model((torch.nn.Conv2d(1, 2, 1), ToTensor()), None, CPU)
    assert torch.equal(classifier.to_input(PHOTO), ToTensor()(PHOTO.convert("L")))


def test_a_module_is_matched_by_the_names_in_its_own_configuration(tmp_path):
    save_images(tmp_path, [f"{name}/a.png" for name in COLOURS])
    network = Colours()
    network.pretrained_cfg = {"label_names": COLOURS}
    assert quick(network, tmp_path).examples["label"].tolist() == [2, 1, 0]
    assert open_model(tiny_vit(), None, CPU).classes == COLOURS
    network.pretrained_cfg = {"label_names": ["of the layer", "that was replaced"]}
    assert quick(network, tinted(3)).clean_accuracy.value == 1
