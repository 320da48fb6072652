"""From what a user gives as the model to a classifier."""

import importlib
import operator
import os
import re
from collections.abc import Sequence
from dataclasses import replace
from pathlib import Path
from typing import Any

import torch
from torch import nn

from ..api import LossFunction, without_collectives
from ..files import PathLike
from ..messages import UsageError, require_count, require_extra
from .checkpoints import CLASS_NAMES, Checkpoint, load_network
from .classifier import Classifier
from .datasets import CLASSES, SHAPES
from .examples import explained, printable
from .hubs import HUBS, named_classes
from .networks import MnistCnn, place

FACTORY = re.compile(r"(\w+(?:\.\w+)*):(\w+(?:\.\w+)*)")
USUAL_SHAPE = (3, 224, 224)  # on which to try a network that takes any size
LONGEST_SIDE = 16_384
FORMS = "timm:NAME, hf:NAME, torchvision:NAME, package.module:function, or a checkpoint file"


def open_model(
    model: Any,
    size: int | Sequence[int] | None,
    device: torch.device,
    weights: PathLike | None = None,
) -> Classifier:
    """The classifier for a name, which goes to `device`, or an object, which stays where it is."""
    is_named = isinstance(model, str | os.PathLike)
    classifier = _load(os.fspath(model), device) if is_named else _wrap(model, None)
    if weights is not None:
        if not is_named or not isinstance(classifier.bare, nn.Module):
            raise UsageError("weights are loaded only into a module that is given by its name")
        checkpoint = Checkpoint(Path(weights))
        checkpoint.load_into(classifier.bare)
        classes = checkpoint.ours.get(CLASS_NAMES) or classifier.classes
        classifier = replace(classifier, name=printable(f"{model} ({weights})"), classes=classes)
    if size is None:
        return classifier
    if classifier.transform or classifier.shape:
        raise UsageError(f"{classifier.name} has its own preprocessing: leave --size out")
    return replace(classifier, shape=_read_size(size))


def _load(name: str, device: torch.device) -> Classifier:
    source, colon, rest = name.partition(":")
    path = Path(name).expanduser()
    if colon and source in HUBS:
        return _from_hub(source, rest, device)
    is_choice = "." in source and not source.endswith(".py") and Path(source).expanduser().is_file()
    if path.is_file() or is_choice:
        network = place(load_network(path), device)
        dataset = "mnist" if isinstance(network, MnistCnn) else "cifar10"
        classes = Checkpoint(path).ours.get(CLASS_NAMES, CLASSES[dataset])
        return Classifier(printable(name), network, None, SHAPES[dataset], classes)
    if source.endswith(".py") or not FACTORY.fullmatch(name):
        raise UsageError(
            f"there is no checkpoint {name}, and a model must be {FORMS}. A library's folder is "
            "given as hf:FOLDER or timm:FOLDER, and a function in mine.py as mine:function"
        )
    made = _imported(name, f"A model must be {FORMS}")
    classifier = _wrap(made() if callable(made) and not isinstance(made, nn.Module) else made, name)
    if isinstance(classifier.network, nn.Module):
        classifier.network.to(device)
    return classifier


def _from_hub(source: str, name: str, device: torch.device) -> Classifier:
    fault, fix = f"could not load {source}:{name}", "check the name and the connection"
    with explained(fault, fix), torch.random.fork_rng(devices=[]), torch.device("cpu"):
        network, transform, classes = HUBS[source](name)
    classifier = _wrap((network.eval(), transform), f"{source}:{name}")
    assert isinstance(classifier.network, nn.Module)
    _place_if_it_runs(classifier.network.to(device), classifier.shape or USUAL_SHAPE, device)
    return replace(classifier, classes=classifier.classes or classes)


def _place_if_it_runs(network: nn.Module, shape: tuple[int, ...], device: torch.device) -> None:
    """Puts a network in channels_last, unless it takes views that only the usual layout allows."""
    try:
        with torch.random.fork_rng(devices=[]), torch.no_grad():
            place(network, device)(torch.zeros(2, *shape, device=device))
    except (RuntimeError, ValueError, AssertionError):  # any other fault shows at the first batch
        for weight in (*network.parameters(), *network.buffers()):
            weight.data = weight.data.clone(memory_format=torch.contiguous_format)


def open_loss(loss: Any) -> LossFunction | None:
    """The user's loss, which may be given by its name."""
    if isinstance(loss, str) and FACTORY.fullmatch(loss):
        loss = _imported(loss, "A loss must be package.module:function")
    if loss is not None and (not callable(loss) or isinstance(loss, type)):
        raise UsageError(
            "the loss must be a function (outputs, y) -> one value an example, or its name as "
            f"package.module:function, got {loss!r}"
        )
    return loss


def _imported(name: str, advice: str) -> Any:
    """What package.module:name stands for. Errors in the user's own code keep their tracebacks."""
    module, _, attribute = name.partition(":")
    try:
        found = importlib.import_module(module)
    except ModuleNotFoundError as error:
        if not f"{module}.".startswith(f"{error.name}."):
            raise
        raise UsageError(f"there is no module {module!r} here or on PYTHONPATH. {advice}") from None
    with explained(f"the module {module} has no {attribute!r}", "correct the name"):
        return operator.attrgetter(attribute)(found)


def _wrap(model: Any, name: str | None) -> Classifier:
    is_pair = isinstance(model, tuple) and len(model) == 2 and isinstance(model[0], nn.Module)
    network, transform = model if is_pair else (model, None)
    if not callable(network):
        raise UsageError(
            f"{name or 'the model'} must give a module, a function or (module, transform), "
            f"got {type(model).__name__}"
        )
    network = without_collectives(network)  # ranks do unequal work, so its collectives would hang
    name = printable(name or getattr(network, "__name__", type(network).__name__))
    if transform is None:
        return Classifier(name, network, classes=named_classes(network))
    require_extra("evaluate", "PIL")
    from .preprocessing import split_transform

    assert isinstance(network, nn.Module)
    return Classifier(name, *split_transform(network, transform), named_classes(network))


def _read_size(size: int | Sequence[int]) -> tuple[int, ...]:
    sides = tuple(size) if isinstance(size, Sequence) else (size,)
    for side in sides:
        require_count("size", side, 1, LONGEST_SIDE)
    shape = {1: (3, *sides, *sides), 2: (3, *sides)}.get(len(sides), sides)
    if len(shape) != 3 or shape[0] not in (1, 3):
        raise UsageError(f"size must be like 224, 96x128 or 1x28x28 (1 or 3 channels), got {size}")
    return shape
