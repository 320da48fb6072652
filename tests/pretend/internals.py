"""Everything in this folder that reaches past the package's public interface."""

import contextlib
import functools
from unittest import mock

import torch

import qnorm_cuda as qn
from qnorm_cuda.cli import demo
from qnorm_cuda.model import graphs, recorder
from qnorm_cuda.model.batching import usual_rows
from qnorm_cuda.model.problem import Problem
from qnorm_cuda.ops import backend, native
from qnorm_cuda.ops.selfcheck import check_kernels
from qnorm_cuda.workflows.training.trainer import Trainer
from qnorm_cuda.zoo.digits import packaged_digits
from qnorm_cuda.zoo.networks import MnistCnn

from ..emulator.graphs import EmulatedRecorder
from .tags import CPU

__all__ = ["MnistCnn", "graphs", "packaged_digits", "recorder", "usual_rows"]


@functools.cache
def _check_kernels(device, default_device):
    check_kernels(device)


def check_kernels_once(device):
    """For each default device, since it takes a second or two."""
    _check_kernels(device, torch.get_default_device())


@contextlib.contextmanager
def served_by_the_cpu():
    """Gives "cuda" the CPU's kernels and emulated graphs. Yields the graphs' recorder."""
    find, emulated = native.find_kernel, EmulatedRecorder()
    backend.native_obstacle.cache_clear()  # a real GPU goes by the same name
    try:
        with (
            mock.patch.object(native, "find_kernel", lambda name, _, dtype: find(name, CPU, dtype)),
            mock.patch.object(backend, "check_kernels", check_kernels_once),
            mock.patch.dict(graphs.RECORDERS, cuda=lambda device: emulated),
        ):
            yield emulated
    finally:
        graphs.drop_kept_graphs()
        backend.native_obstacle.cache_clear()


def around_each_step(context):
    repeat = Problem.repeat

    def watched_repeat(problem, step, state, times):
        def watched(state):
            with context():
                step(state)

        repeat(problem, watched, state, times)

    return mock.patch.object(Problem, "repeat", watched_repeat)


@contextlib.contextmanager
def noting_kernels():
    """Yields a list of the compiled functions that are launched."""
    find, found = native.find_kernel, []

    def noting(*key):
        kernel = find(*key)
        return lambda *arguments: (found.append(kernel), kernel(*arguments))

    with mock.patch.object(native, "find_kernel", noting):
        yield found


def interrupted_before_step(number):
    """Of training."""
    step = Trainer.step

    def interrupting(trainer):
        if trainer.progress.step == number:
            raise KeyboardInterrupt
        return step(trainer)

    return mock.patch.object(Trainer, "step", interrupting)


def short_demo():
    """The demo has no flags for its budgets."""
    return mock.patch.multiple(
        demo,
        HELD_OUT=50,
        packaged_digits=lambda: [tensor[:434] for tensor in packaged_digits()],
        Paper=functools.partial(qn.Paper, m=4, L=1),
        AS_COSTLY=qn.Adaptive(6),
        mc=functools.partial(qn.mc, m=8),
        pgd=functools.partial(qn.pgd, steps=3),
    )
