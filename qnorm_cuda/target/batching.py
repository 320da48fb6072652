"""How many inputs the model sees at once."""

from collections.abc import Callable, Iterator
from typing import NamedTuple, TypeVar

import torch

from ..messages import require_whole, warn
from .state import Outside

T = TypeVar("T")


class Limits(NamedTuple):
    """What a model call holds by default, on one kind of device."""

    rows: int  # past this a model gains little
    elements: int  # this keeps the activations of large images in bounds
    fill: float  # the share of that to reach by stacking, however small the batch
    calls: int  # a stack may span this many, so that the sampler's own work is shared among them


# On a CPU larger calls are slower: their activations leave the cache, and fault in new pages.
LIMITS = {"cpu": Limits(256, 1 << 17, 0.0, 4), "cuda": Limits(2048, 1 << 24, 0.5, 1)}
# An example's draws are stacked this high, so that memory does not depend on how many there are.
STACK = 8
MOST_ELEMENTS = 1 << 22  # large inputs get a whole stack, if it is within this
# Only torch's CUDA allocator has an error type for it. cuDNN drops each algorithm whose workspace
# it cannot get, and then says that it has none.
OUT_OF_MEMORY = (
    "out of memory",
    "can't allocate memory",
    "_ALLOC_FAILED",
    "_ALLOCATION_FAILED",
    "unable to find an engine",
    "Unable to find a valid cuDNN algorithm",
)


def default_rows(input_size: int, limits: Limits) -> int:
    """A power of two, which divides the usual batch sizes."""
    fitting = max(1, limits.elements // input_size, min(STACK, MOST_ELEMENTS // input_size))
    return min(limits.rows, 1 << (fitting.bit_length() - 1))


def is_out_of_memory(error: BaseException) -> bool:
    return isinstance(error, torch.OutOfMemoryError | MemoryError) or any(
        phrase in str(error) for phrase in OUT_OF_MEMORY
    )


class Batching(Outside):
    """A limit on the rows of a model call, halved whenever memory runs out."""

    def __init__(self, batch_size: int | None, input_size: int, device: torch.device) -> None:
        if batch_size is None:
            limits = LIMITS.get(device.type, LIMITS["cuda"])
            self.rows, self._stack = default_rows(input_size, limits), STACK
            self._fill, self._calls = limits.fill, limits.calls
        else:
            require_whole("batch_size", batch_size, 1)
            self.rows = self._stack = int(batch_size)
            self._fill, self._calls = 0.0, 1
        self._warned = False

    def stacks(self, draws: int, examples: int, abreast: int = 1) -> Iterator[int]:
        """Splits independent draws into groups that fill a model call, or a few of them.

        Each example has `abreast` series of them, which go side by side.
        """
        while draws:
            height = max(self._stack, int(self._fill * self.rows) // examples)
            stack = max(1, min(draws, min(height, self._calls * self.rows // examples) // abreast))
            yield stack
            draws -= stack

    def map(self, work: Callable[[slice], T], count: int) -> list[T]:
        """Runs `work` over consecutive slices, redoing a slice in halves if memory runs out."""
        results, start = [], 0
        while start < count:
            size, before = min(self.rows, count - start), start
            try:
                results.append(work(slice(start, start + size)))
                start += size
            except (RuntimeError, MemoryError) as error:
                if size == 1 or not is_out_of_memory(error):
                    raise
                self._halve(size)
            if start == before:
                # cuBLAS and cuDNN allocate past torch, so they need its cache to be given back.
                torch.cuda.empty_cache()
        return results

    def _halve(self, size: int) -> None:
        self.rows = min(self.rows, (size + 1) // 2)
        if not self._warned:
            warn(f"Out of memory at {size} inputs: going on in smaller batches (see batch_size=).")
        self._warned = True
