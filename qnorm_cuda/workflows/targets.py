"""From the labels that a feed reads to the `y` of a batch."""

import math
from collections.abc import Callable, Sequence

import torch
from torch import Tensor

from ..messages import UsageError
from ..zoo.class_names import Classes
from ..zoo.examples import Label, quote
from .feed import Feed


class Targets:
    """Class indices; or, for the user's own loss, numbers as the data has them.

    Attributes:
        classes: None where the labels are passed on as numbers.
    """

    def __init__(
        self,
        feed: Feed,
        names: Sequence[str] | None,
        count_classes: Callable[[], int],
        *,
        is_labelled: bool,
        has_own_loss: bool,
    ) -> None:
        if has_own_loss and not is_labelled:
            raise UsageError("a loss needs a target for each example: give data that has them")
        examples, model_names = feed.examples, names or feed.classifier.classes
        numbers = [_number(label) for label in examples.labels]
        is_named = names or (model_names and examples.classes) or set(numbers) == {None}
        self.classes = (
            Classes(count_classes(), model_names) if is_named or not has_own_loss else None
        )
        if self.classes is None:
            for label in examples.labels:
                _require_number(label)
        elif is_labelled:
            self.classes.learn(examples.labels, examples.classes)
        self._is_whole = all(n is not None and n.is_integer() for n in numbers)

    def of(self, labels: Sequence[Label | Tensor | None]) -> Tensor:
        given = [label for label in labels if label is not None]
        if len(given) < len(labels):
            raise UsageError("some examples have labels and others have none: label all or none")
        if self.classes is not None:
            plain = (int(label) if isinstance(label, Tensor) else label for label in given)
            return torch.tensor(list(map(self.classes.index, plain)), device="cpu")
        targets = [self._tensor(label) for label in given]
        if len(shapes := {tuple(target.shape) for target in targets}) > 1:
            raise UsageError(f"the targets have shapes {sorted(shapes)}: give them all one shape")
        stacked = torch.stack(targets)
        return (
            stacked
            if stacked.is_floating_point() or stacked.dtype == torch.bool
            else stacked.long()
        )

    def _tensor(self, label: Label | Tensor) -> Tensor:
        if isinstance(label, Tensor):
            return label
        number = _require_number(label)
        return torch.tensor(int(number) if self._is_whole else number, device="cpu")


def _number(label: Label) -> float | None:
    try:
        number = float(label)
    except ValueError:
        return None
    return number if math.isfinite(number) else None


def _require_number(label: Label) -> float:
    if (number := _number(label)) is None:
        raise UsageError(
            f"the target {quote(label)} is not a number: correct it, or if the labels are the "
            "names of classes, list those with --classes"
        )
    return number
