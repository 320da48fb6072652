"""One model on one data set. Making a job tries it out, so that faults show before any work."""

import contextlib
import functools
import time
from collections.abc import Iterator, Sequence
from dataclasses import replace
from typing import Any

import numpy as np
import torch
from torch import Tensor

from ...api import Estimate, NoGradient, rounds_coarsely, usual_rows
from ...messages import Notice, UsageError, collected_warnings, warn
from ...zoo.classifier import require_unit_scale
from ...zoo.examples import checksum
from ..feed import Beside, Feed
from ..journal import Row
from ..sweep import to_rows
from ..targets import Targets
from ..wording import counted, notes_of
from .gallery import Gallery
from .protocol import Protocol

CPU_BATCH_ELEMENTS = 1 << 18  # one large image takes minutes
WITNESSES = 4  # fixed draws, on which a resumed run's model must behave as before
# How far the logs of their figures may move: a little in float32 on a CPU, and more elsewhere.
EXACT_DRIFT, ROUGH_DRIFT = 2e-3, 0.1


class Job:
    """Measures batches of a feed by a protocol.

    Attributes:
        warnings: What the trial found, for the caller to give once.
        given: The text of every warning so far, each of which is given only once.
    """

    def __init__(
        self,
        feed: Feed,
        protocol: Protocol,
        device: torch.device | None,
        class_names: Sequence[str] | None,
        use_labels: bool,
    ) -> None:
        """With no `device`, the model runs where its data is, or on torch's default one."""
        self.feed, self.protocol = feed, protocol
        self.model, self.gallery = feed.classifier.network, Gallery()
        sample = feed.sample()
        first = sample.inputs[0]
        self.device = device = device or (
            torch.get_default_device() if first.is_cpu else first.device
        )
        x = torch.stack(sample.inputs).to(device)
        self._probe_index, self._probe = sample.indices[0], x[:1].clone()
        self._beside = sample.beside
        self._side_inputs = feed.side_inputs(sample.beside[self._probe_index], protocol.extra)
        self.dimensions, self.notes = x.dim(), _per_channel(protocol.eps, x)
        self.is_labelled = use_labels and sample.labels[0] is not None
        first_logits = functools.cache(lambda: self._first_logits(sample.indices, x))
        has_own_loss = protocol.loss is not None
        self.targets = Targets(
            feed,
            class_names,
            lambda: first_logits().shape[1],
            is_labelled=self.is_labelled,
            has_own_loss=has_own_loss,
        )
        self.classes = self.targets.classes
        labels = self.targets.of(sample.labels) if self.is_labelled else first_logits().argmax(1)
        self.sample_offsets = None if has_own_loss else labels - first_logits().argmax(1)
        if not has_own_loss:
            self.targets.require_aligned(labels, first_logits().argmax(1))

        self._probe_label = labels[:1]
        first_call = (
            feed.blaming_the_model(x, with_loss=True) if has_own_loss else contextlib.nullcontext()
        )
        with collected_warnings() as notices, first_call, self._blaming([self._probe_index]):
            trial = self._rehearse(copies=1, effort=1)
        chosen = [number % len(x) for number in range(WITNESSES)]
        witnesses = [sample.indices[number] for number in chosen]
        with collected_warnings(), self._blaming(witnesses):
            figures = self._protocol(witnesses, x).behaviour(self.model, x[chosen], labels[chosen])
            probe = self._protocol([self._probe_index], x)
            self.loss_value = probe.loss_value(self.model, self._probe, self._probe_label)
        outputs = trial.worst_loss if has_own_loss else first_logits()
        is_exact = device.type == "cpu" and not rounds_coarsely(outputs)
        self._behaviour: Row = {"logs": figures, "drift": EXACT_DRIFT if is_exact else ROUGH_DRIFT}
        self._is_behaviour_saved = False
        if feed.is_rescaled:
            require_unit_scale(protocol.eps, protocol.bounds)
        self.backend = trial.backend
        found = dict.fromkeys(notice.text for notice in notices if notice.kind != "flags")
        self.warnings = [*feed.examples.warnings, *found]
        self.given = set(self.warnings)
        self.lacks_gradient = "no_gradient" in trial.flags and bool(trial.flags["no_gradient"])

    def settings(self) -> dict[str, Any]:
        """What a resumed run must share. Paths may change, so contents stand for them."""
        examples, indices = self.feed.examples, self.feed.indices
        mapping = self.classes.mapping if self.classes else []
        return self.protocol.settings(self.dimensions) | {
            "examples": None if indices is None else len(indices),
            "first_label": examples.choices.first_label or None,
            "side_inputs": self._side_inputs or None,
            "shape": list(self._probe.shape[1:]),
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
        inputs = self._probe.numel()
        if self.device.type == "cpu":
            usual = min(16, CPU_BATCH_ELEMENTS // inputs)
        else:
            usual = usual_rows(inputs, self.device) // 4
        size = self.protocol.batch_size or max(1, usual)
        if self.feed.indices is not None:
            size = min(size, max(1, len(self.feed.indices) // ranks))
        return size

    def seconds_an_example(self, batch_size: int) -> float:
        """A rough forecast, from timing a few passes."""
        start = time.perf_counter()
        with collected_warnings():  # the work itself will meet them again
            passes = self._rehearse(batch_size, effort=4).passes
        return (time.perf_counter() - start) / (passes * batch_size) * self.protocol.passes

    def work(self, indices: list[int], with_pictures: bool) -> list[Row]:
        batch = self.feed.read(indices)
        rows: list[Row] = [{"index": i, "skipped": cause} for i, cause in batch.skipped.items()]
        if batch.indices:
            x = torch.stack(batch.inputs).to(self.device)
            with collected_warnings() as notices, self._blaming(batch.indices):
                y = self.targets.of(batch.labels) if self.is_labelled else None
                index = torch.tensor(batch.indices, device="cpu")
                protocol = self._protocol(batch.indices, x, batch.beside)
                columns, worst_input = protocol.measure(self.model, x, y, index)
            measured = to_rows(batch.indices, columns)
            measured[0] |= self._remarks(notices)
            if with_pictures:
                self.gallery.illustrate(measured, x, worst_input)
            rows += measured
        return [row | {"name": self.feed.examples.name(row["index"])} for row in rows]

    def _protocol(self, indices: list[int], x: Tensor, beside: Beside | None = None) -> Protocol:
        """`beside` is what the loader gave with these examples, unless they are of the sample."""
        protocol = self.protocol.for_examples(indices, x, self.feed.examples.count)
        rows, names = [(beside or self._beside)[index] for index in indices], self._side_inputs
        try:
            extra = {n: torch.stack([torch.as_tensor(row[n]) for row in rows]) for n in names}
        except (KeyError, RuntimeError) as error:
            raise UsageError(f"each example needs {names}, in one shape: {error}") from None
        return replace(protocol, extra={**protocol.extra, **extra})

    def _rehearse(self, copies: int, effort: int) -> Estimate:
        x, y = (torch.cat([part] * copies) for part in (self._probe, self._probe_label))
        return self._protocol([self._probe_index] * copies, x).rehearse(self.model, x, y, effort)

    def _remarks(self, notices: list[Notice]) -> Row:
        """What a batch's first row saves beside its figures, for whichever process concludes."""
        texts = list(dict.fromkeys(notice.text for notice in notices if notice.kind != "flags"))
        for text in texts:
            if text not in self.given:
                self.given.add(text)
                warn(text)
        remarks: Row = {"warnings": texts} if texts else {}
        if not self._is_behaviour_saved:
            remarks["behaviour"], self._is_behaviour_saved = self._behaviour, True
        return remarks

    def _first_logits(self, indices: list[int], x: Tensor) -> Tensor:
        protocol = self._protocol(indices, x)
        with self.feed.blaming_the_model(x):
            return protocol.logits(self.model, x)

    @contextlib.contextmanager
    def _blaming(self, indices: list[int]) -> Iterator[None]:
        """The estimators know only their own batch, so their errors do not say where they arose."""
        try:
            yield
        except NoGradient as error:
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
