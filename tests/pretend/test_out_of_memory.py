"""CUDA's libraries each have their own words for running out of memory."""

import pytest
import torch

import qnorm_cuda as qn

from ..models import Wrapped, small_problem
from .calls import assert_agree
from .internals import usual_rows
from .tags import CUDA

ERRORS = {
    "torch": torch.OutOfMemoryError("CUDA out of memory. Tried to allocate 2.00 GiB"),
    "runtime": RuntimeError("CUDA error: out of memory"),
    "cublas": RuntimeError(
        "CUDA error: CUBLAS_STATUS_ALLOC_FAILED when calling `cublasCreate(handle)`"
    ),
    "cudnn-8": RuntimeError("cuDNN error: CUDNN_STATUS_ALLOC_FAILED"),
    "cudnn-9": RuntimeError("cuDNN error: CUDNN_STATUS_INTERNAL_ERROR_DEVICE_ALLOCATION_FAILED"),
    "cudnn-internal": RuntimeError("cuDNN error: CUDNN_STATUS_INTERNAL_ERROR"),
    "engine": RuntimeError("GET was unable to find an engine to execute this computation"),
    "algorithm": RuntimeError("Unable to find a valid cuDNN algorithm to run convolution"),
}


def failing_above(rows, model, error, sizes):
    def call(model, x):
        sizes.append(len(x))
        if len(x) > rows:
            raise type(error)(*error.args)
        return model(x)

    return Wrapped(model, call)


def attack(model, x, y):
    return qn.pgd(model, x, y, steps=2, seed=0)


@pytest.mark.parametrize("error", ERRORS.values(), ids=ERRORS)
def test_the_batch_is_halved_and_the_result_is_the_same(error, gpu):
    (model, x, y), sizes = small_problem(gpu, examples=8), []
    with pytest.warns(qn.QNormWarning, match="Out of memory at 8 inputs"):
        found = attack(failing_above(2, model, error, sizes), x, y)
    assert sizes[:2] == [8, 4]
    assert set(sizes[2:]) == {2}
    assert_agree(found, attack(model, x, y), 1e-3)


def test_an_error_that_one_input_also_gets_is_raised(gpu):
    (model, x, y), sizes = small_problem(gpu), []
    with (
        pytest.warns(qn.QNormWarning, match="Out of memory"),
        pytest.raises(RuntimeError, match="unable to find an engine"),
    ):
        attack(failing_above(0, model, ERRORS["engine"], sizes), x, y)
    assert sizes[:3] == [4, 2, 1]


def test_another_cublas_error_is_raised_at_once(gpu):
    (model, x, y), sizes = small_problem(gpu), []
    error = RuntimeError("CUDA error: CUBLAS_STATUS_EXECUTION_FAILED")
    with pytest.raises(RuntimeError, match="EXECUTION_FAILED"):
        attack(failing_above(2, model, error, sizes), x, y)
    assert sizes == [4]


@pytest.mark.parametrize(("gigabytes", "rows"), [(0, 8), (8, 16), (24, 64), (80, 256)])
def test_a_call_holds_as_many_large_images_as_free_memory_allows(
    gigabytes, rows, pretend, monkeypatch
):
    with monkeypatch.context() as patch:
        patch.setattr(torch.cuda, "mem_get_info", lambda device: (gigabytes << 30, 80 << 30))
        assert usual_rows(3 * 224 * 224, CUDA) == rows
