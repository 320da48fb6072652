"""How many inputs the model sees at once."""

from collections.abc import Callable
from typing import NamedTuple, TypeVar

import torch

from ..messages import require_whole, warn

T = TypeVar("T")


class Limits(NamedTuple):
    """What a model call holds by default, on one kind of device."""

    rows: int  # past this a model gains little
    elements: int  # this keeps the activations of large images in bounds
    fill: float  # the share of that to reach by stacking, however small the batch
    calls: int  # a stack may span this many, so that the sampler's own work is shared among them


# On a CPU larger calls are slower: their activations leave the cache, and fault in new pages.
LIMITS = {"cpu": Limits(256, 1 << 17, 1.0, 4), "cuda": Limits(2048, 1 << 24, 0.5, 1)}
# An example's draws are stacked this high, so that memory does not depend on how many there are.
STACK = 8
MOST_ELEMENTS = 1 << 22  # large inputs get a whole stack, if it is within this
# A GPU's calls are sized by its free memory. This is a few times what ResNet-50's backward needs.
BYTES_AN_ELEMENT = 2048
# Only torch's CUDA allocator has an error type for it. cuDNN drops each algorithm whose workspace
# it cannot get, and then says that it has none, or that it met an internal error.
OUT_OF_MEMORY = (
    "out of memory",
    "can't allocate memory",
    "_ALLOC_FAILED",
    "_ALLOCATION_FAILED",
    "CUDNN_STATUS_INTERNAL_ERROR",
    "unable to find an engine",
    "Unable to find a valid cuDNN algorithm",
)


def usual_rows(input_size: int, device: torch.device) -> int:
    """How many inputs a model call holds by default: a power of two, like most batch sizes."""
    rows, elements, _, _ = LIMITS.get(device.type, LIMITS["cuda"])
    if device.type == "cuda":
        cached = torch.cuda.memory_reserved(device) - torch.cuda.memory_allocated(device)
        elements = (torch.cuda.mem_get_info(device)[0] + cached) // BYTES_AN_ELEMENT
    fitting = max(1, elements // input_size, min(STACK, MOST_ELEMENTS // input_size))
    return min(rows, 1 << (fitting.bit_length() - 1))


def is_out_of_memory(error: BaseException) -> bool:
    return isinstance(error, torch.OutOfMemoryError | MemoryError) or (
        isinstance(error, RuntimeError) and any(phrase in str(error) for phrase in OUT_OF_MEMORY)
    )


class Batching:
    """A limit on the rows of a model call, halved whenever memory runs out."""

    def __init__(self, batch_size: int | None, input_size: int, device: torch.device) -> None:
        if batch_size is None:
            self.rows, self._stack = usual_rows(input_size, device), STACK
            _, _, self._fill, self._calls = LIMITS.get(device.type, LIMITS["cuda"])
        else:
            require_whole("batch_size", batch_size, 1)
            self.rows = self._stack = int(batch_size)
            self._fill, self._calls = 0.0, 1
        self._warned = False

    def stacks(self, draws: int, examples: int) -> list[tuple[int, int]]:
        """Splits independent draws into groups that fill a model call, or a few of them.

        Returns each size of group, and how many there are of it.
        """
        height = max(self._stack, int(self._fill * self.rows) // examples)
        size = max(1, min(height, self._calls * self.rows // examples))
        return [group for group in ((size, draws // size), (draws % size, 1)) if all(group)]

    def each(self, count: int, work: Callable[[slice], T]) -> list[T]:
        """Works on consecutive slices of `count` rows. One that runs out of memory is halved."""
        results, start = [], 0
        while start < count:
            stop = min(start + self.rows, count)
            try:
                results.append(work(slice(start, stop)))
                start = stop
                continue
            except Exception as error:
                if stop - start == 1 or not is_out_of_memory(error):
                    raise
            self._halve(stop - start)  # only now has the traceback let go of its tensors
        return results

    def _halve(self, size: int) -> None:
        from .graphs import drop_kept_graphs

        self.rows = min(self.rows, (size + 1) // 2)
        drop_kept_graphs()
        torch.cuda.empty_cache()  # cuBLAS and cuDNN allocate past torch's cache
        if not self._warned:
            advice = "going on in smaller batches (see batch_size=)"
            warn(f"Out of memory at {size} inputs: {advice}.", kind="memory")
        self._warned = True
