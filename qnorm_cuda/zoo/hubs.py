"""Pretrained classifiers from timm, Hugging Face and torchvision, each with its own preprocessing.

None of them is allowed to run code that comes with a model.
"""

from collections.abc import Callable, Mapping
from pathlib import Path
from typing import Any

import torch
from torch import Tensor, nn

from ..messages import UsageError, require_extra
from .checkpoints import require_intact
from .class_names import SYNSET, imagenet_classes
from .examples import some

# A network, its library's transform of a picture, and its classes where it does not name them.
Pretrained = tuple[nn.Module, Callable[[Any], Tensor], list[str]]


def named_classes(network: object) -> list[str]:
    """The classes that a timm or Hugging Face module names in its own configuration."""
    config = getattr(network, "pretrained_cfg", None) or {}
    by_index = getattr(getattr(network, "config", None), "id2label", None)
    names = config.get("label_names") or by_index or []
    if isinstance(names, Mapping):
        names = [names[key] for key in sorted(names, key=int)]
    if len(names) < 2 or names == [f"LABEL_{index}" for index in range(len(names))]:
        return []
    descriptions = config.get("label_descriptions") or {}
    joint = " " if all(SYNSET.fullmatch(str(name)) for name in names) else ", "
    return [f"{n}{joint}{descriptions[n]}" if n in descriptions else str(n) for n in names]


def _check_weights(folder: Path) -> None:
    """Refuses damaged weights in a model's folder, where their format can tell."""
    if not any(folder.glob("*.safetensors")):  # which the libraries would prefer
        for path in (*folder.glob("pytorch_model*.bin"), *folder.glob("*model.pth")):
            require_intact(path)


def from_timm(name: str) -> Pretrained:
    require_extra("timm", "timm")
    import timm

    if Path(name).is_dir():
        _check_weights(Path(name))
        name = f"local-dir:{name}"
    elif "/" in name and ":" not in name:
        name = f"hf-hub:{name}"
    network = timm.create_model(name, pretrained=True)
    if not network.num_classes:
        raise UsageError(f"{name} gives features, not classes: choose a model with a classifier")
    transform = timm.data.create_transform(**timm.data.resolve_model_data_config(network))
    subset = timm.data.infer_imagenet_subset(network)
    return network, transform, imagenet_classes(subset) if subset else []


def from_hugging_face(name: str) -> Pretrained:
    require_extra("hf", "transformers", "torchvision")
    from transformers import AutoImageProcessor, AutoModelForImageClassification

    _check_weights(Path(name))
    network, loading = AutoModelForImageClassification.from_pretrained(
        name,
        dtype=torch.float32,
        output_loading_info=True,
        trust_remote_code=False,
        weights_only=True,
    )
    if missing := sorted(key for key in loading["missing_keys"] if "num_batches" not in key):
        raise UsageError(
            f"{name} has no weights for {some(missing)}, which would be random: choose a model "
            "that was trained to classify images"
        )
    processor = AutoImageProcessor.from_pretrained(name, trust_remote_code=False)
    return network, lambda picture: processor(picture, return_tensors="pt")["pixel_values"][0], []


def from_torchvision(name: str) -> Pretrained:
    """The model named like resnet50, with its default weights, or resnet50.IMAGENET1K_V1."""
    require_extra("torchvision", "torchvision")
    from torchvision import models

    architecture, _, version = name.partition(".")
    if architecture.lower() not in models.list_models(module=models):
        raise UsageError(
            f"torchvision has no classifier {architecture!r}: see torchvision.models.list_models()"
        )
    versions = models.get_model_weights(architecture).__members__
    if (weights := versions.get(version.upper() or "DEFAULT")) is None:
        raise UsageError(f"{architecture} has the weights {', '.join(versions)}, not {version!r}")
    weights.get_state_dict(check_hash=True, weights_only=True)  # its own loading is not so wary
    network = models.get_model(architecture, weights=weights)
    return network, weights.transforms(), weights.meta["categories"]


HUBS = {"timm": from_timm, "hf": from_hugging_face, "torchvision": from_torchvision}
