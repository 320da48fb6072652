"""One model on one data set. Making a job tries it out, so that faults show before any work."""

import contextlib
import functools
import math
import time
from collections.abc import Iterator, Sequence
from dataclasses import replace
from typing import Any

import numpy as np
import torch
from torch import Tensor

from ... import api
from ...messages import UsageError, collected_warnings
from ...zoo.classifier import require_unit_scale
from ...zoo.examples import checksum
from ..feed import Feed, Readings
from ..journal import Row
from ..targets import Targets
from ..wording import counted, notes_of
from .batch import Batch
from .conditions import Conditions

CPU_BATCH_ELEMENTS = 1 << 18  # one large image takes minutes
WITNESSES = 4  # fixed draws, on which a resumed run's model must behave as before
# How far the logs of their figures may move: a little in float32 on a CPU, and more elsewhere.
EXACT_DRIFT, ROUGH_DRIFT = 2e-3, 0.1


class Job:
    """Makes batches of what a feed reads.

    Attributes:
        warnings: What the trial found, for the caller to give once.
        first_doubts: What its sample suggests, and only all the examples can settle.
    """

    def __init__(
        self,
        feed: Feed,
        conditions: Conditions,
        device: torch.device | None,
        class_names: Sequence[str] | None,
        use_labels: bool,
    ) -> None:
        """With no `device`, the model runs where its data is, or on torch's default one."""
        self.feed, self.model, self.conditions = feed, feed.classifier.network, conditions
        read, has_classes = feed.sample(), conditions.has_classes
        first = read.inputs[0]
        self.device = device or (torch.get_default_device() if first.is_cpu else first.device)
        self.is_labelled = use_labels and read.labels[0] is not None
        self._side_inputs = feed.side_inputs(read.beside[0], conditions.extra)
        x, own = self._inputs(read)
        eps = conditions.noise.eps if conditions.is_plain else None
        self.dimensions, self.notes = x.dim(), _per_channel(eps, x)

        @functools.cache
        def logits() -> Tensor:
            with feed.blaming_the_model(x):
                return own.logits(self.model, x)

        self.targets = Targets(
            feed,
            class_names,
            lambda: logits().shape[1],
            is_labelled=self.is_labelled,
            has_own_loss=not has_classes,
        )
        y = self.targets.of(read.labels) if self.is_labelled else logits().argmax(1)
        self.first_doubts = self.targets.check(y, logits().argmax(1)) if has_classes else []
        self._sample = Batch(self.model, x, y, own, [{"index": index} for index in read.indices])

        first_call = contextlib.nullcontext() if has_classes else feed.blaming_the_model(x, True)
        with first_call, self.watching(read.indices[:1]) as warnings:
            trial = self._rehearse(copies=1, effort=1)
        with self.watching(read.indices[:WITNESSES]):
            logs, self.loss_value = self._witness(), self._loss_value()
        outputs = logits() if has_classes else trial.worst_loss
        is_exact = self.device.type == "cpu" and not api.rounds_coarsely(outputs)
        self.behaviour: Row = {"logs": logs, "drift": EXACT_DRIFT if is_exact else ROUGH_DRIFT}
        self.backend, self.warnings = trial.backend, [*feed.examples.warnings, *warnings]
        if feed.is_rescaled:
            require_unit_scale(eps, conditions.bounds)
        if trial.flags.get("no_gradient"):
            self.first_doubts.append(f"an example {api.NO_GRADIENT_ADVICE}.")

    def open(self, read: Readings, rows: list[Row]) -> Batch:
        """With no labels, the clean predictions stand in."""
        x, conditions = self._inputs(read)
        y = self.targets.of(read.labels) if self.is_labelled else None
        if conditions.has_classes and not all("predicted" in row for row in rows):
            predicted = conditions.logits(self.model, x).argmax(1)
            labels = predicted if y is None else y
            for row, label, answer in zip(rows, labels.tolist(), predicted.tolist(), strict=True):
                row |= {"label": label, "predicted": answer, "robust": label == answer} | row
        if y is None:
            y = torch.tensor([row["label"] for row in rows], device="cpu")
        return Batch(self.model, x, y, conditions, rows)

    @contextlib.contextmanager
    def watching(self, indices: list[int]) -> Iterator[list[str]]:
        """Yields a list that ends up with the warnings, and has errors say where they arose."""
        warnings: list[str] = []
        try:
            with collected_warnings() as notices:
                yield warnings
        except api.NoGradient as error:
            advice = "and nor does --spatial (perturbation=)"
            raise UsageError(f"{error}, {advice}{notes_of(error)}") from error
        except ValueError as error:  # the estimators know only their own batch
            ends = dict.fromkeys(self.feed.examples.name(i) for i in (indices[0], indices[-1]))
            place = f"at example {' to '.join(ends)}"
            raise UsageError(f"{error} ({place}){notes_of(error)}") from error
        warnings += dict.fromkeys(notice.text for notice in notices if notice.kind != "flags")

    def settings(self) -> dict[str, Any]:
        """What every measurement in a folder shares. Paths may change, so contents stand in."""
        examples, indices, classes = self.feed.examples, self.feed.indices, self.targets.classes
        mapping = classes.mapping if classes else []
        return self.conditions.settings(self.dimensions) | {
            "examples": None if indices is None else len(indices),
            "first_label": examples.choices.first_label or None,
            "side_inputs": self._side_inputs or None,
            "shape": list(self._sample.x.shape[1:]),
            "model_checksum": self.feed.classifier.fingerprint(),
            "data_checksum": examples.fingerprint(indices or ()),
            "label_checksum": checksum(mapping) if self.is_labelled else None,
        }

    def require_same_behaviour(self, rows: Iterator[Row], of_model_alone: bool = False) -> None:
        """Weights and names are not all: code, attributes and a transform's arguments count."""
        if not (stored := next(filter(None, (row.get("behaviour") for row in rows)), None)):
            return
        drift, logs = max(stored["drift"], self.behaviour["drift"]), self.behaviour["logs"]
        for name in logs.keys() & {"clean loss"} if of_model_alone else logs:
            for before, now in zip(stored["logs"][name], logs[name], strict=True):
                if abs(now - before) > drift:
                    raise UsageError(
                        f"the {name} of a fixed example was {np.exp(before):.4g} when this run "
                        f"began and is now {np.exp(now):.4g}, so the perturbation or the model "
                        "has changed: choose another folder"
                    )

    def batch_size(self, ranks: int) -> int:
        """Examples at a time. Each has several inputs in a model call, and a batch is a save."""
        inputs = self._sample.x[0].numel()
        if self.device.type == "cpu":
            usual = min(16, CPU_BATCH_ELEMENTS // inputs)
        else:
            usual = api.usual_rows(inputs, self.device) // 4
        size = self.conditions.options["batch_size"] or max(1, usual)
        if self.feed.indices is not None:
            size = min(size, max(1, len(self.feed.indices) // ranks))
        return size

    def seconds_a_pass(self, batch_size: int) -> float:
        """A rough forecast, from timing a few."""
        start = time.perf_counter()
        with collected_warnings():  # the work itself will meet them again
            passes = self._rehearse(batch_size, effort=4).passes
        return (time.perf_counter() - start) / (passes * batch_size)

    def _inputs(self, read: Readings) -> tuple[Tensor, Conditions]:
        """The conditions are those of these examples, with the side inputs that a loader gave."""
        x, names = torch.stack(read.inputs).to(self.device), self._side_inputs
        own = self.conditions.for_examples(read.indices, x, self.feed.examples.count)
        try:
            extra = {n: torch.stack([torch.as_tensor(b[n]) for b in read.beside]) for n in names}
        except (KeyError, RuntimeError) as error:
            raise UsageError(f"each example needs {names}, in one shape: {error}") from None
        return x, replace(own, extra={**own.extra, **extra})

    def _try(self, estimator: Any, places: list[int], **arguments: Any) -> api.Estimate:
        """On some of the sample. Nothing is compiled, since these shapes would not come again."""
        batch = self._sample.take(places)
        noise = batch.conditions.noise
        return batch.call(estimator, perturbation=noise, index=None, compile=False, **arguments)

    def _rehearse(self, copies: int, effort: int) -> api.Estimate:
        """A short search, to find faults and to time a pass."""
        if self.conditions.is_ball:
            return self._try(api.pgd, [0] * copies, steps=effort)
        method = api.Adaptive(api.LEAST_BUDGET)
        return self._try(self.conditions.sampler, [0] * copies, q=1, method=method)

    def _witness(self, **arguments: Any) -> dict[str, list[float]]:
        """The logs of the loss at some fixed draws, and of how far those lie from x."""
        places = [number % len(self._sample.x) for number in range(WITNESSES)]
        drawn = self._try(api.mc, places, q=1, m=1, graphs=False, precision="full", **arguments)
        change = drawn.worst_input - self._sample.x[places].to(drawn.worst_input)
        size = change.abs().flatten(1).mean(1)
        logs = {"loss": drawn.log_value, "perturbation's size": size.log()}
        if self.conditions.has_classes:  # that of a close fit is all rounding
            logs["clean loss"] = drawn.clean_loss.log()
        return {name: values.tolist() for name, values in logs.items()}

    def _loss_value(self) -> float | None:
        """The user's loss of made-up outputs, which tells two losses apart whatever the model."""
        if (loss := self.conditions.options["loss"]) is None:
            return None
        calls = []

        def recorded(outputs: Any, targets: Tensor) -> Tensor:
            calls.append((api.map_tensors(_made_up, outputs), targets))
            return loss(outputs, targets)

        self._witness(loss=recorded)
        value = loss(*calls[0])[0].item()
        return value if math.isfinite(value) else None


def _per_channel(eps: Any, x: Tensor) -> list[str]:
    """A note on a plain list of radii, since it may have been meant as a sweep."""
    if not isinstance(eps, list | tuple | np.ndarray) or np.ndim(eps[:1]) != 1 or len(eps) < 2:
        return []
    advice = "To measure at each of several radii, give them as sweep="
    if len(eps) != x.shape[1]:
        raise UsageError(
            f"eps has {len(eps)} values, for {counted(x.shape[1], 'channel')}. {advice}"
        )
    return [f"eps has a value for each channel. {advice}."]


def _made_up(outputs: Tensor) -> Tensor:
    """The same values in every row, within the range of logits and of probabilities."""
    if not (outputs.is_floating_point() and outputs.dim()):
        return outputs
    row = torch.linspace(0.1, 0.9, outputs[0].numel(), device=outputs.device)
    return row.to(outputs.dtype).view(outputs.shape[1:]).expand_as(outputs).clone()
