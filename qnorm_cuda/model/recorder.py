"""Capturing CUDA graphs, with no effect on the user's own graphs, streams or settings."""

import contextlib
import functools
import threading
import time
import weakref
from collections.abc import Callable
from typing import Any

import torch

# A step whose kernels end this soon after their last launch was waiting on the host.
HOST_BOUND = 1.25

_capturing = threading.Lock()  # torch allows one capture at a time
_parked: list[torch.cuda.CUDAGraph] = []
_refused: list[torch.cuda.CUDAGraph] = []  # torch's allocators go on pointing at these


class Studio:
    """Where the graphs that will be replayed on one stream are captured. It lasts.

    A graph freezes the address of the cuBLAS workspace of the stream that it was captured on, and
    others can free that: torch.compile does, and in new versions of torch so does any graph's end.
    So a workspace must lie in a pool that lasts as long as the graphs that use it.
    """

    def __init__(self, replaying: torch.cuda.Stream) -> None:
        # torch hands out the same few streams in turn, so this is from the set that few ask for.
        self._stream = torch.cuda.Stream(replaying.device, priority=-1)
        self._weight = torch.zeros(8, 8, device=replaying.device)
        self._pool = torch.cuda.graph_pool_handle()
        self._multiply()  # cuBLAS cannot start up during a capture
        self.tidy()

    def tidy(self) -> None:
        """Leaves the stream with a workspace in the studio's own pool, or with none.

        A good capture also clears the mark that a refused one leaves on the default generator.
        """
        self._pool_holder = self.record(self._multiply, self._pool)

    def record(self, step: Callable[[], object], pool: Any) -> torch.cuda.CUDAGraph:
        graph = torch.cuda.CUDAGraph()
        with torch.cuda.stream(self._stream):
            # Data loaders and NCCL have threads of their own, which may go on using CUDA.
            graph.capture_begin(pool, capture_error_mode="thread_local")
            try:
                step()
            finally:
                self._end(graph, pool)
        return graph

    def _end(self, graph: torch.cuda.CUDAGraph, pool: Any) -> None:
        try:
            graph.capture_end()
        except RuntimeError:
            _refused.append(graph)
            # torch's allocator may still be serving the pool, and no public call stops that. If
            # these are gone, it costs only the pool's memory.
            with contextlib.suppress(AttributeError, TypeError, RuntimeError):
                torch._C._cuda_endAllocateToPool(self._stream.device.index, pool)
                torch._C._cuda_releasePool(self._stream.device.index, pool)
            raise

    @torch.enable_grad()
    def _multiply(self) -> None:
        """The backward runs on another thread, which has a workspace of its own."""
        weight = self._weight.detach().requires_grad_()
        torch.autograd.grad(torch.addmm(weight[0], weight, weight).sum(), weight)


studio_for = functools.cache(Studio)


class Replay:
    def __init__(self, graph: torch.cuda.CUDAGraph) -> None:
        self.graph = graph
        weakref.finalize(self, _release, graph).atexit = False

    def __call__(self) -> None:
        self.graph.replay()


def _release(graph: torch.cuda.CUDAGraph) -> None:
    """The collector may end a graph's owner during any capture, which freeing it would spoil."""
    if torch.cuda.is_current_stream_capturing():
        _parked.append(graph)


class CudaRecorder:
    """Captures graphs that never run at once, so that they can share their memory.

    Attributes:
        memory: The bytes of their pool.
        capacity: The device's bytes.
    """

    def __init__(self, device: torch.device) -> None:
        self.device, self.memory = device, 0
        self.capacity = torch.cuda.get_device_properties(device).total_memory
        self._replays: weakref.WeakSet[Replay] = weakref.WeakSet()
        self._stream = torch.cuda.current_stream(device)

    def is_current(self) -> bool:
        """Replays on two streams could overlap."""
        return torch.cuda.current_stream(self.device) == self._stream

    def waits_on_host(self, step: Callable[[], object]) -> bool:
        """Takes the step, and tells whether launches were what held it up."""
        self._stream.synchronize()
        start = time.perf_counter()
        step()
        launched = time.perf_counter()
        self._stream.synchronize()
        return time.perf_counter() - start < HOST_BOUND * (launched - start)

    def capture(self, step: Callable[[], object]) -> Callable[[], None]:
        """Records the step without running it."""
        with _capturing, torch.cuda.device(self.device):
            _parked.clear()
            if (sibling := next(iter(self._replays), None)) is None:
                self.memory = 0
                torch.cuda.empty_cache()  # ended pools are freed only here, or when memory runs out
            pool = sibling.graph.pool() if sibling else torch.cuda.graph_pool_handle()
            studio = studio_for(self._stream)
            studio.tidy()
            before = torch.cuda.memory_reserved()
            try:
                replay = Replay(studio.record(step, pool))
            except BaseException:
                studio.tidy()
                raise
            self.memory += torch.cuda.memory_reserved() - before
        self._replays.add(replay)
        return replay
