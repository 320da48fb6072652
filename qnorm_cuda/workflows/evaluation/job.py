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
from ...messages import UsageError, collected_warnings, warn
from ...zoo.classifier import require_unit_scale
from ...zoo.examples import checksum
from ..feed import Beside, Feed, Readings
from ..journal import Row
from ..targets import Targets
from ..wording import counted, notes_of
from .batch import Batch
from .conditions import Conditions
from .gallery import Gallery, SavedInputs
from .measurement import Measurement

CPU_BATCH_ELEMENTS = 1 << 18  # one large image takes minutes
WITNESSES = 4  # fixed draws, on which a resumed run's model must behave as before
# How far the logs of their figures may move: a little in float32 on a CPU, and more elsewhere.
EXACT_DRIFT, ROUGH_DRIFT = 2e-3, 0.1


class Job:
    """Takes batches of a feed through some measurements, which share their conditions.

    Attributes:
        warnings: What the trial found, for the caller to give once.
        given: The text of every warning so far, each of which is given only once.
        gallery, inputs: What keeps the pictures and the adversarial inputs, if anything does.
    """

    def __init__(
        self,
        feed: Feed,
        measurements: list[Measurement],
        device: torch.device | None,
        class_names: Sequence[str] | None,
        use_labels: bool,
    ) -> None:
        """With no `device`, the model runs where its data is, or on torch's default one."""
        self.feed, self.model, self.measurements = feed, feed.classifier.network, measurements
        self.conditions = conditions = measurements[0].conditions
        self.gallery: Gallery | None = None
        self.inputs: SavedInputs | None = None
        self._sample = sample = feed.sample()
        first = sample.inputs[0]
        self.device = device or (torch.get_default_device() if first.is_cpu else first.device)
        self._x = x = torch.stack(sample.inputs).to(self.device)
        self._side_inputs = feed.side_inputs(sample.beside[sample.indices[0]], conditions.extra)
        self.dimensions, self.notes = x.dim(), _per_channel(conditions.eps, x)
        self.is_labelled = use_labels and sample.labels[0] is not None

        @functools.cache
        def logits() -> Tensor:
            own = self._conditions(sample.indices, sample.beside)
            with feed.blaming_the_model(x):
                return own.logits(self.model, x)

        self.targets = Targets(
            feed,
            class_names,
            lambda: logits().shape[1],
            is_labelled=self.is_labelled,
            has_own_loss=not conditions.has_classes,
        )
        self.classes = self.targets.classes
        self._y = self.targets.of(sample.labels) if self.is_labelled else logits().argmax(1)
        self.first_doubts = []
        if conditions.has_classes:
            self.first_doubts = self.targets.check(self._y, logits().argmax(1))

        first_call: Any = contextlib.nullcontext()
        if not conditions.has_classes:
            first_call = feed.blaming_the_model(x, with_loss=True)
        with collected_warnings() as notices, first_call, self._blaming(sample.indices[:1]):
            trial = self._rehearse(copies=1, effort=1)
        with collected_warnings(), self._blaming(sample.indices[:WITNESSES]):
            logs, self.loss_value = self._witness(), self._loss_value()
        outputs = logits() if conditions.has_classes else trial.worst_loss
        is_exact = self.device.type == "cpu" and not api.rounds_coarsely(outputs)
        self._behaviour: Row = {"logs": logs, "drift": EXACT_DRIFT if is_exact else ROUGH_DRIFT}
        self._is_behaviour_saved, self.backend = False, trial.backend
        if feed.is_rescaled:
            require_unit_scale(conditions.eps, conditions.bounds)
        found = dict.fromkeys(notice.text for notice in notices if notice.kind != "flags")
        self.warnings = [*feed.examples.warnings, *found]
        self.given = set(self.warnings)
        if trial.flags.get("no_gradient"):
            self.first_doubts.append(f"an example {api.NO_GRADIENT_ADVICE}.")

    def settings(self) -> dict[str, Any]:
        """What every measurement in a folder shares. Paths may change, so contents stand in."""
        examples, indices = self.feed.examples, self.feed.indices
        mapping = self.classes.mapping if self.classes else []
        return self.conditions.settings(self.dimensions) | {
            "examples": None if indices is None else len(indices),
            "first_label": examples.choices.first_label or None,
            "side_inputs": self._side_inputs or None,
            "shape": list(self._x.shape[1:]),
            "model_checksum": self.feed.classifier.fingerprint(),
            "data_checksum": examples.fingerprint(indices or ()),
            "label_checksum": checksum(mapping) if self.is_labelled else None,
        }

    def require_same_behaviour(self, rows: Iterator[Row], of_model_alone: bool = False) -> None:
        """Weights and names are not all: code, attributes and a transform's arguments count."""
        if stored := next(filter(None, (row.get("behaviour") for row in rows)), None):
            drift = max(stored["drift"], self._behaviour["drift"])
            for name, logs in self._behaviour["logs"].items():
                if name == "clean loss" or not of_model_alone:
                    for before, now in zip(stored["logs"][name], logs, strict=True):
                        _require_close(f"the {name} of a fixed example", before, now, drift)

    def batch_size(self, ranks: int) -> int:
        """Examples at a time. Each has several inputs in a model call, and a batch is a save."""
        inputs = self._x[0].numel()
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

    def pending(self, row: Row) -> list[Measurement]:
        """What an example still needs. An input that was not saved must be found again."""
        if "skipped" in row:
            return []
        is_lost = self.inputs and not self.inputs.path(row).exists()
        return [m for m in self.measurements if (is_lost and m.attacks) or not m.is_done(row)]

    def work(self, rows: list[Row]) -> list[Row]:
        by_index = {row["index"]: row for row in rows}
        read = self.feed.read(by_index)
        skipped: list[Row] = [
            {"index": index, "skipped": cause} for index, cause in read.skipped.items()
        ]
        if rows := [by_index[index] for index in read.indices]:
            with collected_warnings() as notices, self._blaming(read.indices):
                self._measure(self._open(read, rows))
            texts = dict.fromkeys(notice.text for notice in notices if notice.kind != "flags")
            for text in (text for text in texts if text not in self.given):
                self.given.add(text)
                warn(text)
            # A batch's first row saves these, for whichever process concludes.
            if texts:
                rows[0]["warnings"] = [*rows[0].get("warnings", ()), *texts]
            if not self._is_behaviour_saved:
                rows[0].setdefault("behaviour", self._behaviour)
                self._is_behaviour_saved = True
        return [row | {"name": self.feed.examples.name(row["index"])} for row in skipped + rows]

    def _open(self, read: Readings, rows: list[Row]) -> Batch:
        """With no labels, the clean predictions stand in."""
        x = torch.stack(read.inputs).to(self.device)
        conditions = self._conditions(read.indices, read.beside)
        y = self.targets.of(read.labels) if self.is_labelled else None
        if conditions.has_classes and not all("predicted" in row for row in rows):
            predicted = conditions.logits(self.model, x).argmax(1)
            labels = predicted if y is None else y
            for row, label, answer in zip(rows, labels.tolist(), predicted.tolist(), strict=True):
                row |= {"label": label, "predicted": answer, "robust": label == answer} | row
        if y is None:
            y = torch.tensor([row["label"] for row in rows], device="cpu")
        return Batch(self.model, x, y, conditions, rows)

    def _measure(self, batch: Batch) -> None:
        pending = list(map(self.pending, batch.rows))
        for row in batch.rows:
            if self.inputs and not self.inputs.path(row).exists():
                row.pop("strongest", None)
        for measurement in self.measurements:
            if part := batch.only(any(m is measurement for m in each) for each in pending):
                measurement.measure(part)
                for row in part.rows:
                    row.setdefault("done", {})[measurement.name] = measurement.settings
            if self.gallery and measurement.exhibit:
                self.gallery.illustrate(measurement.exhibit, batch)
        if self.inputs:
            self.inputs.keep(batch)

    def _conditions(self, indices: list[int], beside: Beside) -> Conditions:
        """`beside` is what the loader gave with these examples."""
        conditions = self.conditions.for_examples(indices, self._x, self.feed.examples.count)
        rows, names = [beside[index] for index in indices], self._side_inputs
        try:
            extra = {n: torch.stack([torch.as_tensor(row[n]) for row in rows]) for n in names}
        except (KeyError, RuntimeError) as error:
            raise UsageError(f"each example needs {names}, in one shape: {error}") from None
        return replace(conditions, extra={**conditions.extra, **extra})

    def _try(self, estimator: Any, places: list[int], **arguments: Any) -> api.Estimate:
        """On some of the sample. Nothing is compiled, since these shapes would not come again."""
        own = self._conditions([self._sample.indices[n] for n in places], self._sample.beside)
        arguments = own.arguments | {"compile": False} | arguments
        return estimator(self.model, self._x[places], self._y[places], **arguments)

    def _rehearse(self, copies: int, effort: int) -> api.Estimate:
        """A short search, to find faults and to time a pass."""
        if self.conditions.is_ball:
            return self._try(api.pgd, [0] * copies, steps=effort)
        estimator = api.ps_hmc if self.conditions.noise.has_gradient else api.ps_mh
        return self._try(estimator, [0] * copies, q=1, method=api.Adaptive(api.LEAST_BUDGET))

    def _witness(self, **arguments: Any) -> dict[str, list[float]]:
        """The logs of the loss at some fixed draws, and of how far those lie from x."""
        places = [number % len(self._x) for number in range(WITNESSES)]
        drawn = self._try(api.mc, places, q=1, m=1, graphs=False, precision="full", **arguments)
        change = drawn.worst_input - self._x[places].to(drawn.worst_input)
        logs = {
            "loss": drawn.log_value,
            "perturbation's size": change.abs().flatten(1).mean(1).log(),
        }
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

    @contextlib.contextmanager
    def _blaming(self, indices: list[int]) -> Iterator[None]:
        """The estimators know only their own batch, so their errors do not say where they arose."""
        try:
            yield
        except api.NoGradient as error:
            raise UsageError(
                f"{error}, and nor does --spatial (perturbation=){notes_of(error)}"
            ) from error
        except ValueError as error:
            names = dict.fromkeys(self.feed.examples.name(i) for i in (indices[0], indices[-1]))
            raise UsageError(
                f"{error} (at example {' to '.join(names)}){notes_of(error)}"
            ) from error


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


def _require_close(what: str, log_before: float, log_now: float, drift: float) -> None:
    if abs(log_now - log_before) > drift:
        before, now = torch.tensor([log_before, log_now], dtype=torch.float64).exp().tolist()
        raise UsageError(
            f"{what} was {before:.4g} when this run began and is now {now:.4g}, so the "
            "perturbation or the model has changed: choose another folder"
        )


def _made_up(outputs: Tensor) -> Tensor:
    """The same values in every row, within the range of logits and of probabilities."""
    if not (outputs.is_floating_point() and outputs.dim()):
        return outputs
    row = torch.linspace(0.1, 0.9, outputs[0].numel(), device=outputs.device)
    return row.to(outputs.dtype).view(outputs.shape[1:]).expand_as(outputs).clone()
