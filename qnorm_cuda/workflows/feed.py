"""The data in the form that the model takes: inputs of one shape, with their labels."""

import contextlib
import inspect
from collections.abc import Collection, Iterable, Iterator, Mapping, Sequence
from typing import Any, NamedTuple

import numpy as np
import torch
from torch import Tensor

from ..messages import UsageError, require_whole
from ..zoo.arrays import ArrayFile
from ..zoo.classifier import Classifier, is_rescaled
from ..zoo.examples import Examples, Label, Unreadable, printable
from ..zoo.loaders import HEAD
from .wording import notes_of

SAMPLE = 64


class Readings(NamedTuple):
    indices: list[int]
    inputs: list[Tensor]
    labels: list[Label | Tensor | None]
    skipped: dict[int, str]  # why each of the others could not be read
    beside: list[Mapping[str, Any]]  # the other numbers that a loader gave


class Feed:
    """`indices` are the examples to measure, or None for all of a stream."""

    def __init__(
        self, classifier: Classifier, examples: Examples, limit: int | None, seed: int
    ) -> None:
        self.classifier, self.examples = classifier, examples
        if isinstance(examples, ArrayFile):
            examples.arrange(classifier.takes_images)
        self.indices: Sequence[int] | None = None
        if limit is not None:
            require_whole("limit", limit, 1)
            self.indices = examples.sample(int(limit), int(seed))
        elif examples.count is not None:
            self.indices = range(examples.count)
        self.is_rescaled = False  # whether any input so far was brought to [0, 1]
        self._first: tuple[str, torch.Size] | None = None

    def read(self, indices: Iterable[int]) -> Readings:
        batch = Readings([], [], [], {}, [])
        for index in indices:
            try:
                if (example := self.examples.read(index)) is None:
                    break
                x = self.classifier.to_input(example.image)
                if isinstance(example.label, Tensor) and example.label.isnan().any():
                    raise Unreadable("its target contains NaN")
            except Unreadable as fault:
                batch.skipped[index] = printable(str(fault))
                continue
            self._check_shape(self.examples.name(index), x.shape)
            self.is_rescaled |= is_rescaled(example.image)
            batch.indices.append(index)
            batch.inputs.append(x)
            batch.labels.append(example.label)
            batch.beside.append(example.beside)
        return batch

    def sample(self) -> Readings:
        """A few readable examples from all over the data, or from the start of a stream."""
        pool = range(HEAD) if self.indices is None else self.indices
        stride = -(-len(pool) // SAMPLE)
        tries = (pool[start::stride] for start in range(stride))
        causes: list[str] = []
        for batch in map(self.read, tries):
            if batch.indices:
                return batch
            causes += (f"{self.examples.name(i)}: {why}" for i, why in batch.skipped.items())
        raise UsageError(
            f"{self.examples.description} has no example that can be read"
            + "".join(f"\n  {cause}" for cause in causes[:5])
        )

    def side_inputs(self, beside: Mapping[str, Any], given: Collection[str]) -> list[str]:
        """Of the other numbers that a loader gave, those that the model names and is not given."""
        if not (keys := [key for key in beside if key not in given]):
            return []
        forward = getattr(self.classifier.bare, "forward", self.classifier.bare)
        try:
            others = [*inspect.signature(forward).parameters.values()][1:]
        except ValueError:  # it is not Python, so it may take anything
            others = [inspect.Parameter("keywords", inspect.Parameter.VAR_KEYWORD)]
        names = [each.name for each in others if each.name in keys]
        takes_any = any(each.kind is each.VAR_KEYWORD for each in others)
        for key in keys:
            is_nameless = key.startswith("[")
            could_be_taken = (others and not given) if is_nameless else takes_any
            # One number for each example is taken for its index or its weight.
            if could_be_taken and key not in names and np.ndim(beside[key]) > 0:
                raise UsageError(
                    f"the data also gives {key!r}, and it is unclear whether the model needs it. "
                    "If so, give it in a dict under a name that its forward has, or as extra=. If "
                    "not, leave it out of the data"
                )
        return names

    @contextlib.contextmanager
    def blaming_the_model(self, x: Tensor, with_loss: bool = False) -> Iterator[None]:
        """For the model's first call, whose failure most often means that it takes other inputs."""
        try:
            yield
        except UsageError:
            raise
        except (RuntimeError, ValueError, TypeError, IndexError, AssertionError) as error:
            culprit = self.classifier.name + " or the loss" * with_loss
            fix = "give that, as in --size 224 or --size 1x28x28"
            if self.classifier.transform:
                fix = "have its transform give that"
            elif isinstance(self.examples, ArrayFile):
                fix += ", or give --layout images or --layout stored"
            raise UsageError(
                f"{culprit} failed on inputs of shape {tuple(x.shape)}, with "
                f"{type(error).__name__}: {str(error).rstrip('.')}. If it takes another size, "
                f"{fix}. If it needs data for each example, such as a mask, pass that as extra="
                f"{notes_of(error)}"
            ) from error

    def _check_shape(self, name: str, shape: torch.Size) -> None:
        self._first = first, expected = self._first or (name, shape)
        if shape != expected:
            raise UsageError(
                f"example {name} has shape {tuple(shape)}, but {first} has {tuple(expected)}: "
                "give the size that the model takes, as in --size 224"
            )
