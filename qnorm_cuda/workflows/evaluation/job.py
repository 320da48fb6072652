"""One model on one data set. Making a job tries it out, so that faults show before any work."""

import contextlib
import math
import time
from collections.abc import Iterator, Sequence
from typing import Any

import torch
from torch import Tensor

from ...api import NoGradient, usual_rows
from ...messages import UsageError, collected_warnings, warn
from ...zoo.class_names import Classes
from ...zoo.classifier import require_unit_scale
from ...zoo.examples import Label, checksum
from ..journal import Row
from ..sweep import to_rows
from .feed import Feed
from .gallery import Gallery
from .protocol import Protocol

CPU_BATCH_ELEMENTS = 1 << 18  # one large image takes minutes


class Job:
    """`warnings` holds what the trial found, for the caller to give once."""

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
        self.model, self.gallery = feed.classifier.network, Gallery(protocol)
        sample = feed.sample()
        first = sample.inputs[0]
        self.device = device = device or (
            torch.get_default_device() if first.is_cpu else first.device
        )
        self._probe_index, self._probe = sample.indices[0], first[None].to(device)
        logits = self._first_logits(torch.stack(sample.inputs).to(device))
        self.classes = Classes(logits.shape[1], class_names or feed.classifier.classes)
        self.is_labelled = use_labels and sample.labels[0] is not None
        if self.is_labelled:
            self.classes.learn(feed.examples.labels, feed.examples.classes)
        predicted, labels = logits.argmax(1), self._indices(sample.labels)
        labels = predicted if labels is None else labels
        self.sample_offsets = labels - predicted

        self._probe_label = labels[:1]
        with collected_warnings() as notices, self._blaming([self._probe_index]):
            trial = protocol.rehearse(self.model, self._probe, self._probe_label, effort=1)
        if feed.is_rescaled:
            require_unit_scale(protocol.eps, protocol.bounds)
        self.backend, self._probe_loss = trial.backend, float(trial.clean_loss)
        self._notices = list(dict.fromkeys(each for each in notices if each.kind != "flags"))
        self.warnings = [*feed.examples.warnings, *(notice.text for notice in self._notices)]

    def settings(self) -> dict[str, Any]:
        """What a resumed run must share. Paths may change, so contents stand for them."""
        examples, indices = self.feed.examples, self.feed.indices
        return self.protocol.settings() | {
            "examples": None if indices is None else len(indices),
            "shape": list(self._probe.shape[1:]),
            "model_checksum": self.feed.classifier.fingerprint(),
            "data_checksum": examples.fingerprint(indices or ()),
            "label_checksum": checksum(self.classes.mapping) if self.is_labelled else None,
        }

    def require_same_answers(self, rows: Iterator[Row]) -> None:
        """Weights are not all of a model: its code and its preprocessing can change too."""
        row = next((row for row in rows if row["index"] >= self._probe_index), {})
        if row.get("index") != self._probe_index or "skipped" in row:
            return
        before, now = row["clean_loss"], self._probe_loss
        is_random = any(notice.kind == "random" for notice in self._notices)
        # Wide enough for the rounding of another device.
        if not (math.isclose(before, now, rel_tol=0.1) or math.isnan(before + now) or is_random):
            raise UsageError(
                f"the clean loss of example {row['name']} was {before:.3g} when this run began and "
                f"is now {now:.3g}, so the model has changed: choose another folder"
            )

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
        x, y = (torch.cat([part] * batch_size) for part in (self._probe, self._probe_label))
        start = time.perf_counter()
        with self._only_new_warnings():
            passes = self.protocol.rehearse(self.model, x, y, effort=4).passes
        return (time.perf_counter() - start) / (passes * batch_size) * self.protocol.passes

    def work(self, indices: list[int], with_pictures: bool) -> list[Row]:
        batch = self.feed.read(indices)
        rows: list[Row] = [{"index": i, "skipped": cause} for i, cause in batch.skipped.items()]
        if batch.indices:
            x = torch.stack(batch.inputs).to(self.device)
            with self._only_new_warnings(), self._blaming(batch.indices):
                y, index = self._indices(batch.labels), torch.tensor(batch.indices, device="cpu")
                columns, worst_input = self.protocol.measure(self.model, x, y, index)
            measured = to_rows(batch.indices, columns)
            if with_pictures:
                self.gallery.illustrate(measured, x, worst_input)
            rows += measured
        return [row | {"name": self.feed.examples.name(row["index"])} for row in rows]

    def _first_logits(self, x: Tensor) -> Tensor:
        try:
            return self.protocol.logits(self.model, x)
        except (RuntimeError, ValueError, TypeError, AssertionError) as error:
            raise UsageError(
                f"{self.feed.classifier.name} failed on inputs of shape {tuple(x.shape)}, with "
                f"{type(error).__name__}: {str(error).rstrip('.')}. If it takes another size, give "
                "that, as in --size 224 or --size 1x28x28"
            ) from error

    def _indices(self, labels: list[Label | None]) -> Tensor | None:
        if not self.is_labelled:
            return None
        if None in labels:
            raise UsageError("some examples have labels and others have none: label all or none")
        indices = [self.classes.index(label) for label in labels if label is not None]
        return torch.tensor(indices, device="cpu")

    @contextlib.contextmanager
    def _only_new_warnings(self) -> Iterator[None]:
        """Flags are counted in the results, and any other warning is given once."""
        with collected_warnings() as notices:
            yield
        for notice in notices:
            if notice.kind != "flags" and notice not in self._notices:
                self._notices.append(notice)
                warn(notice.text, notice.kind)

    @contextlib.contextmanager
    def _blaming(self, indices: list[int]) -> Iterator[None]:
        """The estimators know only their own batch, so their errors do not say where they arose."""
        try:
            yield
        except NoGradient as error:
            raise UsageError(f"{error}, and nor does --spatial (perturbation=)") from error
        except ValueError as error:
            names = dict.fromkeys(self.feed.examples.name(i) for i in (indices[0], indices[-1]))
            raise UsageError(f"{error} (at example {' to '.join(names)})") from error
