"""The processes that share a job: those that torchrun started, or this one alone."""

import atexit
import contextlib
import datetime
import os
import sys
from collections.abc import Callable, Iterator, Mapping
from dataclasses import dataclass
from pathlib import Path
from typing import Any, TypeVar

import torch
import torch.distributed as dist
from torch import Tensor

from ..messages import UsageError, warn
from .folders import claim_folder

T = TypeVar("T")

PATIENCE = datetime.timedelta(days=7)  # a rank may wait out another's whole share of a job


@dataclass(frozen=True)
class Ranks:
    device: torch.device
    rank: int = 0
    size: int = 1

    @property
    def is_first(self) -> bool:
        return self.rank == 0

    def gather(self, value: T) -> list[T]:
        """Every rank's value, on every rank."""
        values = [value] * self.size
        if self.size > 1:
            dist.all_gather_object(values, value)
        return values

    def barrier(self) -> None:
        self.gather(None)

    def say(self, text: str) -> None:
        if self.is_first:
            print(text, flush=True)

    def warn(self, *texts: str) -> None:
        for text in texts if self.is_first else ():
            warn(text)

    def sum(self, values: Tensor) -> Tensor:
        if self.size > 1:
            dist.all_reduce(values := values.clone())
        return values

    def most(self, values: list[int]) -> list[int]:
        """The largest that any rank has of each."""
        if self.size == 1:
            return values
        largest = torch.tensor(values, dtype=torch.int64, device=self.device)
        dist.all_reduce(largest, dist.ReduceOp.MAX)
        return largest.tolist()

    def copy_from_first(self, tensors: list[Tensor]) -> None:
        if self.size > 1 and tensors:
            joined = torch.cat([tensor.flatten().double() for tensor in tensors])
            dist.broadcast(joined, 0)
            for tensor, part in zip(
                tensors, joined.split([t.numel() for t in tensors]), strict=True
            ):
                tensor.copy_(part.view_as(tensor))

    def on_first(self, work: Callable[[], object]) -> None:
        """The first rank works while the others wait. If it fails, they all do."""
        failure = None
        try:
            if self.is_first:
                work()
        except UsageError as error:
            failure = error
        if message := self.gather(failure and str(failure))[0]:
            raise failure or UsageError(message)

    @contextlib.contextmanager
    def claim(
        self, folder: Path, kind: str, version: int, settings: Mapping[str, Any]
    ) -> Iterator[None]:
        """`claim_folder`, on behalf of all the ranks."""
        with contextlib.ExitStack() as held:
            self.on_first(lambda: held.enter_context(claim_folder(folder, kind, version, settings)))
            yield


def best_device() -> torch.device:
    return torch.device("cuda" if torch.cuda.is_available() else "cpu")


def choose_device(name: str | torch.device | None) -> torch.device:
    """A GPU with no number is the one for this process's local rank."""
    try:
        device = best_device() if name is None else torch.device(name)
    except RuntimeError:
        raise UsageError(f"the device must be like cpu, cuda or cuda:1, got {name!r}") from None
    if device.type != "cuda":
        return device
    number = int(os.environ.get("LOCAL_RANK", 0)) if device.index is None else device.index
    if number >= torch.cuda.device_count():
        raise UsageError(
            f"there is no cuda:{number}, since torch sees {torch.cuda.device_count()} GPUs: "
            "choose another device, or start fewer processes"
        )
    return torch.device("cuda", number)


@contextlib.contextmanager
def join_ranks(device: str | torch.device | None = None) -> Iterator[Ranks]:
    """Uses the caller's process group if there is one, and otherwise starts torchrun's.

    That one lasts until the process exits, since torchrun's store can serve only one.
    """
    chosen = choose_device(device)
    with torch.cuda.device(chosen) if chosen.type == "cuda" else contextlib.nullcontext():
        if not _has_group() and int(os.environ.get("WORLD_SIZE", 1)) > 1:
            backend = "cpu:gloo,cuda:nccl" if chosen.type == "cuda" else "gloo"
            dist.init_process_group(backend, timeout=PATIENCE)
            atexit.register(_leave)
        try:
            yield Ranks(chosen, *((dist.get_rank(), dist.get_world_size()) if _has_group() else ()))
        except Exception:
            atexit.unregister(_leave)
            raise


def _leave() -> None:
    """Not after an error: it would wait for ranks that are waiting for this one."""
    if _has_group() and not hasattr(sys, "last_value"):
        dist.destroy_process_group()


def _has_group() -> bool:
    return dist.is_available() and dist.is_initialized()
