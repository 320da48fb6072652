"""How many inputs the model sees at once."""

from collections.abc import Callable, Iterator
from typing import TypeVar

import torch

from ..messages import require_whole, warn
from .state import Outside

T = TypeVar("T")

# Default limits as (inputs, elements): past the first a model gains little, and the second keeps
# the activations of large images in bounds.
DEFAULT_LIMITS = {"cpu": (256, 1 << 22), "cuda": (2048, 1 << 24)}
# An example's draws are stacked this high, so that memory does not depend on how many there are.
DEFAULT_STACK = 8
# Or higher, up to this share of the limit, where a small batch would leave a device idle.
LEAST_FILL = {"cpu": 0.0, "cuda": 0.5}


def is_out_of_memory(error: BaseException) -> bool:
    phrases = ("out of memory", "can't allocate memory")
    return isinstance(error, torch.OutOfMemoryError | MemoryError) or any(
        phrase in str(error) for phrase in phrases
    )


class Batching(Outside):
    """A limit on the rows of a model call, halved whenever memory runs out."""

    def __init__(self, batch_size: int | None, input_size: int, device: torch.device) -> None:
        if batch_size is None:
            rows, elements = DEFAULT_LIMITS.get(device.type, DEFAULT_LIMITS["cuda"])
            self.rows, self._stack = max(1, min(rows, elements // input_size)), DEFAULT_STACK
            self._fill = LEAST_FILL.get(device.type, 0.0)
        else:
            require_whole("batch_size", batch_size, 1)
            self.rows = self._stack = int(batch_size)
            self._fill = 0.0
        self._warned = False

    def stacks(self, draws: int, examples: int, abreast: int = 1) -> Iterator[int]:
        """Splits independent draws into groups that fill a model call.

        Each example has `abreast` series of them, which go side by side.
        """
        while draws:
            height = max(self._stack, int(self._fill * self.rows) // examples)
            stack = max(1, min(draws, min(height, self.rows // examples) // abreast))
            yield stack
            draws -= stack

    def map(self, work: Callable[[slice], T], count: int) -> list[T]:
        """Runs `work` over consecutive slices, redoing a slice in halves if memory runs out."""
        results, start = [], 0
        while start < count:
            size = min(self.rows, count - start)
            try:
                results.append(work(slice(start, start + size)))
                start += size
            except (RuntimeError, MemoryError) as error:
                if size == 1 or not is_out_of_memory(error):
                    raise
                self._halve(size)
        return results

    def _halve(self, size: int) -> None:
        self.rows = min(self.rows, (size + 1) // 2)
        if not self._warned:
            warn(f"Out of memory at {size} inputs: going on in smaller batches (see batch_size=).")
        self._warned = True
