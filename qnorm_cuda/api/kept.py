"""The table in which `QNormLoss` keeps each example's tilt between epochs."""

import math
import os

import torch
import torch.distributed as dist
from torch import Tensor
from torch.nn.functional import pad

from ..messages import UsageError
from ..methods.kept import KeptFit
from ..model.batching import is_out_of_memory
from ..model.model import Forward, distributed_wrapper

STORED = torch.bfloat16  # it has float32's range, and a tilt is far noisier than its rounding
MOST_OF_MEMORY = 0.5  # on a CPU, where a checkpoint is a second copy and too much kills the process


def table_for(stored: Tensor | None, shape: tuple[int, int], device: torch.device) -> Tensor:
    """The stored table on this device, or a new one."""
    if stored is not None and stored.shape != shape:
        raise UsageError(
            f"the kept tilts have {stored.shape[1]:,} values an example, but this batch needs "
            f"{shape[1]:,}: give every batch the same shape and kind of noise"
        )
    size = math.prod(shape) * STORED.itemsize
    too_large = UsageError(
        f"kept tilts for {shape[0]:,} examples take {size / 2**30:,.1f} GiB, for which the "
        f"{device.type} has no room: leave out examples= (--no-keep-tilts), and raise the budget"
    )
    memory = os.sysconf("SC_PHYS_PAGES") * os.sysconf("SC_PAGE_SIZE")
    if device.type == "cpu" and size > MOST_OF_MEMORY * memory:
        raise too_large
    try:
        return (
            torch.zeros(shape, dtype=STORED, device=device) if stored is None else stored.to(device)
        )
    except RuntimeError as error:
        raise too_large if is_out_of_memory(error) else error from error


def require_even_ranks(model: Forward) -> None:
    """DDP has no public way to say that it is under `join`."""
    if getattr(getattr(distributed_wrapper(model), "_join_config", None), "enable", False):
        raise UsageError(
            "kept tilts are shared at every backward, so a rank cannot leave early under join(): "
            "give every rank as many batches, as DistributedSampler does"
        )


def read_source(source: Tensor | None, x: Tensor) -> Tensor | None:
    if source is None:
        return None
    if not isinstance(source, Tensor) or source.shape != x.shape or source.is_floating_point():
        raise ValueError(
            f"source must be whole numbers in the shape of x, {tuple(x.shape)}: flip and crop "
            "torch.arange(x[0].numel()).view_as(x[0]) as each example was, and pad it with -1"
        )
    return source.flatten(1).long()


class Visit:
    """One call's rows of the table, seen through the flips and crops that `source` describes."""

    def __init__(self, table: Tensor, index: Tensor, source: Tensor | None) -> None:
        self.table, self.index, self.columns = table, index, None
        self.fits: list[KeptFit] = []
        self.slopes = self._rows = table[index]
        if source is not None:
            size, width = source.shape[1], table.shape[1]
            # Padding reads and writes a spare column. An ℓ2 ball's hidden coordinates stay put.
            columns = source.where((source >= 0) & (source < size), width).to(table.device)
            hidden = torch.arange(size, width, device=table.device).expand(len(index), -1)
            self.columns, self._rows = torch.cat([columns, hidden], 1), pad(self._rows, (0, 1))
            self.slopes = self._rows.gather(1, self.columns)

    def store(self) -> Tensor:
        rows = torch.cat([fit.slopes[:, 0] for fit in self.fits]).to(STORED)
        if self.columns is not None:
            rows = self._rows.scatter(1, self.columns, rows)[:, :-1]
        self.table[self.index] = rows
        return rows

    def watch(self, inputs: Tensor, log_loss: Tensor, model: Forward, learns: bool) -> None:
        """The backward from (B, 1) log-losses to their inputs is one more step, if it `learns`."""
        weights: list[Tensor] = []

        @torch.no_grad()
        def learn(gradient: Tensor) -> None:
            sizes = [len(fit.slopes) for fit in self.fits]
            parts = gradient.flatten(2).split(sizes), weights.pop().split(sizes)
            for fit, *part in zip(self.fits, *parts, strict=True):
                if learns:
                    fit.learn(*part)
            self._share(self.store(), model)

        log_loss.register_hook(weights.append)
        inputs.register_hook(learn)

    def _share(self, rows: Tensor, model: Forward) -> None:
        """Any rank may get these examples next, so every rank keeps the whole table."""
        if (wrapper := distributed_wrapper(model)) is None:
            return
        own = self.index.cpu(), rows.cpu()
        gathered = [own] * dist.get_world_size(wrapper.process_group)
        dist.all_gather_object(gathered, own, wrapper.process_group)
        for index, theirs in reversed(gathered):  # where two had one example, the first counts
            self.table[index.to(self.index)] = theirs.to(self.table)
