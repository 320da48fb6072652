"""`CudaRecorder` against a fake of torch's graph API, which fails as torch 2.11's does."""

import contextlib
import itertools
from types import SimpleNamespace

import pytest
import torch

from .internals import CudaRecorder
from .tags import CUDA


class FakeStream:
    def __init__(self, device=None):
        pass

    def wait_stream(self, other):
        pass


class FakeCuda:
    """When CUDA refuses a capture, torch's `capture_end` raises before it tidies anything up."""

    def __init__(self):
        self.stream = self.main = FakeStream()
        self.generator_is_capturing = self.is_refused = False
        self.serving, self.held, self.handles = set(), set(), itertools.count(1)

    @contextlib.contextmanager
    def on_stream(self, stream):
        before, self.stream = self.stream, stream
        try:
            yield
        finally:
            self.stream = before

    @contextlib.contextmanager
    def capturing(self, graph, pool, stream, mode):
        pool = pool or next(self.handles)
        before, self.stream = self.stream, stream
        self.generator_is_capturing, self.is_refused = True, False
        self.serving.add(pool)
        try:
            yield
        finally:
            if self.is_refused:
                self.held.add(pool)  # only a finished graph gives its pool back
                raise RuntimeError("operation failed due to a previous error during capture")
            self.stop_serving(0, pool)
            self.generator_is_capturing, self.stream = False, before

    def stop_serving(self, device, pool):
        if pool not in self.serving:
            raise RuntimeError("endAllocatePool: not currently recording to mempool_id")
        self.serving.remove(pool)

    def refuse(self):
        self.is_refused = True
        raise RuntimeError("operation not permitted when stream is capturing")

    def assert_tidy(self):
        assert not self.generator_is_capturing
        assert not self.serving | self.held
        assert self.stream is self.main


@pytest.fixture
def cuda(pretend, monkeypatch):
    fake = FakeCuda()
    for owner, name, value in [
        (torch.cuda, "Stream", FakeStream),
        (torch.cuda, "stream", fake.on_stream),
        (torch.cuda, "current_stream", lambda device: fake.stream),
        (torch.cuda, "CUDAGraph", lambda: SimpleNamespace(replay=lambda: "replayed")),
        (torch.cuda, "graph", fake.capturing),
        (torch.cuda, "graph_pool_handle", lambda: next(fake.handles)),
        (torch._C, "_cuda_clearCublasWorkspaces", lambda: None),
        (torch._C, "_cuda_endAllocateToPool", fake.stop_serving),
        (torch._C, "_cuda_releasePool", lambda device, pool: fake.held.remove(pool)),
    ]:
        # A torch that was built with CUDA must really have each of them.
        monkeypatch.setattr(owner, name, value, raising=torch.backends.cuda.is_built())
    return fake


def test_a_refused_capture_leaves_nothing_behind(cuda):
    recorder = CudaRecorder(CUDA)
    with pytest.raises(RuntimeError, match="previous error during capture"):
        recorder.capture(cuda.refuse)
    cuda.assert_tidy()
    assert recorder.capture(lambda: None)() == "replayed"


@pytest.mark.parametrize("error", [ValueError, KeyboardInterrupt])
def test_a_steps_own_error_comes_through_and_no_pool_is_released_twice(error, cuda):
    def step():
        raise error

    with pytest.raises(error):
        CudaRecorder(CUDA).capture(step)
    cuda.assert_tidy()
