"""`CudaRecorder` against a fake of torch's graph API, which fails as torch 2.11's does."""

import contextlib
import itertools
import warnings
import weakref
from types import SimpleNamespace

import pytest
import torch

from .internals import recorder
from .tags import CUDA


class FakeStream:
    def __init__(self, device, priority=0):
        self.device = device


class FakeGraph:
    """When CUDA refuses a capture, torch's `capture_end` raises before it tidies anything up."""

    def __init__(self, cuda):
        self._cuda = cuda

    def capture_begin(self, pool, capture_error_mode):
        cuda, self._pool = self._cuda, pool
        cuda.is_capturing, cuda.generator_is_capturing, cuda.is_refused = True, True, False
        cuda.serving.add(pool)
        cuda.captured_on.add(cuda.stream)
        weakref.finalize(self, cuda.destroy_a_graph)

    def capture_end(self):
        cuda = self._cuda
        cuda.is_capturing = False
        if cuda.is_refused:
            cuda.held.add(self._pool)  # only a finished graph gives its pool back
            raise RuntimeError("operation failed due to a previous error during capture")
        cuda.stop_serving(0, self._pool)
        cuda.generator_is_capturing = False

    def pool(self):
        return self._pool

    def replay(self):
        self._cuda.replays += 1


class FakeCuda:
    def __init__(self):
        self.stream = self.main = FakeStream(CUDA)
        self.is_capturing = self.generator_is_capturing = self.is_refused = False
        self.serving, self.held, self.captured_on = set(), set(), set()
        self.handles, self.replays, self.global_changes = itertools.count(1), 0, []

    @contextlib.contextmanager
    def on_stream(self, stream):
        before, self.stream = self.stream, stream
        try:
            yield
        finally:
            self.stream = before

    def stop_serving(self, device, pool):
        if pool not in self.serving:
            raise RuntimeError("endAllocatePool: not currently recording to mempool_id")
        self.serving.remove(pool)

    def destroy_a_graph(self):
        self.is_refused |= self.is_capturing

    def refuse(self):
        self.is_refused = True
        raise RuntimeError("operation not permitted when stream is capturing")

    def assert_tidy(self):
        assert not self.generator_is_capturing
        assert not self.serving | self.held
        assert self.stream is self.main


@pytest.fixture
def cuda(pretend):
    fake = FakeCuda()
    fakes = [
        (torch.cuda, "Stream", FakeStream),
        (torch.cuda, "stream", fake.on_stream),
        (torch.cuda, "current_stream", lambda device: fake.stream),
        (torch.cuda, "CUDAGraph", lambda: FakeGraph(fake)),
        (torch.cuda, "graph_pool_handle", lambda: next(fake.handles)),
        (torch.cuda, "is_current_stream_capturing", lambda: fake.is_capturing),
        (torch.cuda, "get_device_properties", lambda device: SimpleNamespace(total_memory=1)),
        (torch.cuda, "set_sync_debug_mode", fake.global_changes.append),
        (torch._C, "_cuda_clearCublasWorkspaces", lambda: fake.global_changes.append("cuBLAS")),
        (torch._C, "_cuda_endAllocateToPool", fake.stop_serving),
        (torch._C, "_cuda_releasePool", lambda device, pool: fake.held.remove(pool)),
    ]
    with pytest.MonkeyPatch.context() as patch:
        for owner, name, value in fakes:
            # A torch that was built with CUDA must really have each of them.
            patch.setattr(owner, name, value, raising=torch.backends.cuda.is_built())
        yield fake


def test_a_refused_capture_leaves_nothing_behind(cuda):
    with pytest.raises(RuntimeError, match="previous error during capture"):
        recorder.CudaRecorder(CUDA).capture(cuda.refuse)
    cuda.assert_tidy()
    recorder.CudaRecorder(CUDA).capture(lambda: None)()
    assert cuda.replays == 1


def test_a_refused_capture_is_survived_without_torchs_private_calls(cuda):
    del torch._C._cuda_endAllocateToPool
    with pytest.raises(RuntimeError, match="previous error during capture"):
        recorder.CudaRecorder(CUDA).capture(cuda.refuse)
    assert not cuda.generator_is_capturing


@pytest.mark.parametrize("error", [ValueError, KeyboardInterrupt])
def test_a_steps_own_error_comes_through_and_no_pool_is_released_twice(error, cuda):
    def step():
        raise error

    with pytest.raises(error):
        recorder.CudaRecorder(CUDA).capture(step)
    cuda.assert_tidy()


def test_a_graph_that_ends_during_another_capture_does_not_spoil_it(cuda):
    earlier = [recorder.CudaRecorder(CUDA).capture(lambda: None)]
    graph = weakref.ref(earlier[0].graph)
    recorder.CudaRecorder(CUDA).capture(earlier.clear)
    recorder.CudaRecorder(CUDA).capture(lambda: None)
    assert graph() is None


def test_captures_share_one_stream_and_change_nothing_for_the_whole_process(cuda):
    filters, seen = warnings.filters, []
    for _ in range(3):
        recorder.CudaRecorder(CUDA).capture(lambda: seen.append(warnings.filters))
    assert all(each is filters for each in seen)
    assert not cuda.global_changes
    assert len(cuda.captured_on - {cuda.main}) == 1
