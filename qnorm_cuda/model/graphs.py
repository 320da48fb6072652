"""Replaying a sampler's step, model included, as a CUDA graph.

A graph works on fixed addresses, so it is captured on a copy of the step's state. Any later state
of the same layout is copied in, stepped and copied out: one graph serves every batch.
"""

import contextlib
import threading
import warnings
from collections import Counter
from collections.abc import Callable, Hashable, Iterator
from typing import Any, Generic, Literal, TypeVar

import torch

from ..messages import warn
from .state import Meter, StateCopy

S = TypeVar("S")

REHEARSALS = 3  # real steps before a capture: libraries set themselves up in the first few
MOST_GRAPHS = 40  # past this, the one unused for longest is dropped
# Unless graphs were asked for, a step gets one only if it runs often and waits on launches.
LEAST_STEPS, MOST_ELEMENTS = 16, 1 << 22


class NotCapturable(Exception):
    pass


@contextlib.contextmanager
def own_cublas_workspace() -> Iterator[None]:
    """Puts it in the graph's pool. A stream's is freed when any graph captured on it is dropped."""
    torch._C._cuda_clearCublasWorkspaces()
    try:
        yield
    finally:
        torch._C._cuda_clearCublasWorkspaces()


class CudaRecorder:
    """Graphs that never run at once and keep no outputs, so that they can share their memory."""

    def __init__(self, device: torch.device) -> None:
        self.device, self.stream = device, torch.cuda.Stream(device)
        self.pool = torch.cuda.graph_pool_handle()

    def rehearse(self, step: Callable[[], None], strictly: bool) -> None:
        """`strictly`, a wait for the device raises here, with less harm than in a capture."""
        if not strictly:
            with self._aside():
                return step()
        usual = torch.cuda.get_sync_debug_mode()
        # The mode holds for the whole process, so "error" would raise in other threads too.
        with self._aside(), warnings.catch_warnings(record=True, action="ignore") as waits:
            warnings.filterwarnings("always", "called a synchronizing")
            try:
                torch.cuda.set_sync_debug_mode("warn")
                step()
            finally:
                torch.cuda.set_sync_debug_mode(usual)
        if waits:
            raise RuntimeError("it waits for the device")
        return None

    def capture(self, step: Callable[[], None]) -> Callable[[], None]:
        """Records the step without running it."""
        try:
            return self._record(step, self.pool).replay
        except BaseException:
            self._recover()
            raise

    def _record(self, step: Callable[[], object], pool: Any) -> torch.cuda.CUDAGraph:
        graph = torch.cuda.CUDAGraph()
        # Data loaders and NCCL have threads of their own, which may go on using CUDA.
        capturing = torch.cuda.graph(graph, pool, self.stream, "thread_local")
        with own_cublas_workspace(), self._aside(), capturing:
            step()
        return graph

    def _recover(self) -> None:
        """Does what torch's `capture_end` skips when CUDA refuses a capture.

        The allocator goes on serving the graph's pool, and up to torch 2.11 at least the default
        generator stays marked as capturing. Only the end of a good capture clears that mark.
        """
        with contextlib.suppress(RuntimeError):  # the step failed, but the capture ended well
            torch._C._cuda_endAllocateToPool(self.device.index, self.pool)
            torch._C._cuda_releasePool(self.device.index, self.pool)
        self._record(lambda: torch.zeros(1, device=self.device), pool=None)

    @contextlib.contextmanager
    def _aside(self) -> Iterator[None]:
        """It also puts the caller's stream back, which a failed capture does not."""
        main = torch.cuda.current_stream(self.device)
        self.stream.wait_stream(main)
        try:
            with torch.cuda.device(self.device), torch.cuda.stream(self.stream):
                yield
        finally:
            main.wait_stream(self.stream)


RECORDERS = {"cuda": CudaRecorder}


def copy_all(destinations: list[torch.Tensor], sources: list[torch.Tensor]) -> None:
    """In a launch for each dtype. Given several, torch would take one for each tensor."""
    for dtype in {tensor.dtype for tensor in sources}:
        pairs = (pair for pair in zip(destinations, sources, strict=True) if pair[1].dtype == dtype)
        ours, theirs = zip(*pairs, strict=True)
        torch._foreach_copy_(ours, theirs)


class Graph(Generic[S]):
    def __init__(
        self, step: Callable[[S], object], state: S, meter: Meter, recorder: CudaRecorder
    ) -> None:
        self._copy, self._step, self._recorder = StateCopy(state, torch.clone), step, recorder
        self._meter: Meter = self._copy.twin_of(meter)
        self._written: list[int] = []
        self._replay: Callable[[], None] | None = None
        self._rehearsals, self._passes = 0, 0.0

    def run(self, state: StateCopy[S], times: int, meter: Meter) -> None:
        """If it raises, `state` and `meter` are as they were."""
        copy_all(self._copy.tensors, state.tensors)
        done = 0
        while done < times and self._replay is None:
            done += self._prepare()
        meter.add(done * self._passes)
        for _ in range(times - done):
            assert self._replay
            self._replay()
            meter.add(self._passes)
        ours, theirs = ([side.tensors[at] for at in self._written] for side in (self._copy, state))
        copy_all(theirs, ours)

    def _prepare(self) -> int:
        """A rehearsal or the capture. Returns how many steps that took."""
        versions = [tensor._version for tensor in self._copy.tensors]
        self._meter.passes = 0
        try:
            if self._rehearsals == REHEARSALS:
                self._replay = self._recorder.capture(self._call)
                return 0
            self._recorder.rehearse(self._call, strictly=self._rehearsals > 0)
        except RuntimeError as error:
            raise NotCapturable(str(error).strip().partition("\n")[0]) from error
        self._rehearsals, self._passes = self._rehearsals + 1, self._meter.passes
        self._written = [
            at for at, t in enumerate(self._copy.tensors) if t._version != versions[at]
        ]
        return 1

    def _call(self) -> None:
        self._step(self._copy.state)


class Graphs:
    """The graphs of one model. They outlive a call if its caller keeps this.

    Unless they are `asked` for, they are used only where they are safe and likely to pay.
    """

    def __init__(self, asked: bool = True) -> None:
        self.asked, self.were_used, self._is_ruled_out = asked, False, False
        self._graphs: dict[Hashable, Graph] = {}
        self._steps: Counter[Hashable] = Counter()
        self._recorder: CudaRecorder | None = None
        self._serves: Hashable = None

    def may_serve(self, device: torch.device) -> bool:
        is_alone = threading.current_thread() is threading.main_thread()  # one capture at a time
        return self.asked or (device.type == "cuda" and is_alone and not self._is_ruled_out)

    def serve(self, model: Hashable, device: torch.device) -> None:
        """`model` is whatever a graph depends on apart from its state."""
        if model == self._serves:
            return
        self._graphs, self._steps, self._recorder, self._serves = {}, Counter(), None, model
        if device.type in RECORDERS:
            self._recorder = RECORDERS[device.type](device)
        else:
            warn(f"graphs=True needs CUDA, and the model is on {device}: running without graphs.")

    def require_steady(self, model: Hashable) -> None:
        """A replay runs no Python, so a model whose forward has changed it gets none unasked."""
        if not self.asked and model != self._serves:
            self._give_up()

    def repeat(self, step: Callable[[S], object], state: S, times: int, meter: Meter) -> bool:
        """Whether the steps were taken. If not, `state` is as it was."""
        if self._recorder is None or not times:
            return False
        found = StateCopy(state, lambda tensor: tensor)
        key = step, *found.layout
        if not self.asked and key not in self._graphs:
            self._steps[hash(key)] += times
            largest = max(tensor.numel() for tensor in found.tensors)
            if self._steps[hash(key)] < LEAST_STEPS or largest > MOST_ELEMENTS:
                return False
        graph = self._graphs.pop(key, None) or Graph(step, state, meter, self._recorder)
        self._graphs[key] = graph  # last in the order of use
        try:
            graph.run(found, times, meter)
        except NotCapturable as error:
            self._give_up()
            if self.asked:
                warn(
                    f"The model's step cannot be captured as a CUDA graph ({error}): running "
                    "without graphs. Reading a value on the host, as .item() does, is the usual "
                    "cause."
                )
            return False
        if len(self._graphs) > MOST_GRAPHS:
            del self._graphs[next(iter(self._graphs))]
        self.were_used = True
        return True

    def _give_up(self) -> None:
        self._graphs, self._recorder, self._is_ruled_out = {}, None, True

    def __reduce__(self) -> tuple[type, tuple[bool]]:
        return Graphs, (self.asked,)  # a copy or a pickle of whatever holds this starts afresh


GraphChoice = bool | Literal["auto"] | Graphs
