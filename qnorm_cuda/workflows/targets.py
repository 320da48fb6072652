"""From the labels that a feed reads to the `y` of a batch."""

import math
from collections.abc import Callable, Sequence

import torch
from torch import Tensor

from ..messages import UsageError
from ..zoo.class_names import Classes
from ..zoo.examples import Label, quote
from .feed import Feed

# Labels are off by one if enough of them are next to the prediction:
LEAST_SHIFTED = 5
SHIFTED_PER_RIGHT = 3  # more, for each that equals it
SHIFTED_SHARE = 0.15  # of all the labels, beyond what chance gives
NEAR_CHANCE = 0.15  # of the way from chance to a perfect score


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
        examples, model_names = feed.examples, feed.classifier.classes
        numbers = [_number(label) for label in examples.labels]
        is_named = names or (model_names and examples.classes) or set(numbers) == {None}
        self._first, self.classes = examples.choices.first_label, None
        if is_named or not has_own_loss:
            count = count_classes()
            # A configuration keeps its names when the last layer is replaced.
            names = names or (model_names if len(model_names or ()) == count else None)
            self.classes = Classes(count, names, self._first or 0)
        elif self._first is not None:
            raise UsageError("your loss gets the targets as they are: leave --first-label out")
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

    def _require_aligned(self, labels: Tensor, predicted: Tensor) -> None:
        """Refuses indices that are one class off the predictions, and miss the class at one end."""
        if self._first is not None or self.classes is None or self.classes.by_index is None:
            return
        right, chance = int((labels == predicted).sum()), 1 / self.classes.count
        least = LEAST_SHIFTED + SHIFTED_PER_RIGHT * right
        least = max(least, int((chance + SHIFTED_SHARE) * len(labels)))
        for first, unused in ((1, 0), (-1, self.classes.count - 1)):
            shifted = labels[labels - first == predicted]
            if len(shifted) >= least and len(shifted.unique()) > 1 and unused not in labels:
                cause = "count from 1" if first == 1 else "leave out a first, background class"
                raise UsageError(
                    f"the labels look off by one: {len(shifted)} of {len(labels)} are next to the "
                    f"prediction, and {right} equal it. If they {cause}, give --first-label "
                    f"{first}. If they are right, give --first-label 0"
                )

    def check(self, labels: Tensor, predicted: Tensor) -> list[str]:
        """A warning, if so few right answers suggest that the model was fed or read wrongly."""
        assert self.classes
        self.classes.require_likely_order(labels.tolist(), predicted.tolist())
        self._require_aligned(labels, predicted)
        right, chance = int((labels == predicted).sum()), 1 / self.classes.count
        if right / len(labels) > chance + NEAR_CHANCE * (1 - chance):
            return []
        return [
            f"Clean accuracy is {right} of {len(labels)}, near chance ({100 * chance:.3g}%), so "
            "the figures may say little. Likely causes: the labels are numbered in another order "
            "than the model's classes (see --classes and --first-label); the model expects "
            "normalised inputs, and does not normalise them itself; it was trained on other "
            "images, or at another size; or its weights are not loaded."
        ]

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
