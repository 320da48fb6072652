"""Every kernel against its twin. A new operator is picked up from its signature."""

import pytest
import torch
from hypothesis import given, settings
from hypothesis import strategies as st

from qnorm_cuda.ops import OPERATORS
from qnorm_cuda.ops.selfcheck import compare_with_twin, copy_to, example_arguments

every_operator = pytest.mark.parametrize("operator", OPERATORS.values(), ids=OPERATORS)
every_dtype = pytest.mark.parametrize("dtype", [torch.float32, torch.float64], ids=["f32", "f64"])


def sizes_near(operator, size):
    """Rows of about this many elements, whatever the operator calls them."""
    if "H" in operator.signature.letters:
        side = {784: 28, 150_528: 224}.get(size)
        return {"H": side or 1 + size // 47, "W": side or min(size, 47), "C": 1 + size % 3}
    return {"D": size, "C": min(size + 1, 5000), "P": min(size, 151)}


@every_operator
@every_dtype
@pytest.mark.parametrize("size", [1, 151, 1024, 2051])
def test_awkward_sizes(kernels, operator, dtype, size):
    arguments = example_arguments(operator, dtype, B=2, **sizes_near(operator, size))
    compare_with_twin(operator, arguments, kernels.device)


@every_operator
@pytest.mark.parametrize(("examples", "size"), [(128, 784), (2, 150_528)])
def test_full_size(kernels, operator, examples, size):
    # In float64, since among this many floats some would round to the other side of a wall.
    arguments = example_arguments(
        operator, torch.float64, B=examples, K=1, Q=1, **sizes_near(operator, size)
    )
    compare_with_twin(operator, arguments, kernels.device)


@every_operator
@settings(max_examples=15)
@given(
    sizes=st.fixed_dictionaries(
        {c: st.integers(1, 4) for c in "BKQM"}
        | {c: st.integers(2, 50) for c in "CHWYXP"}
        | {"D": st.integers(1, 3100)}
    ),
    seed=st.integers(0, 2**32),
)
def test_any_shape(device, operator, sizes, seed):
    compare_with_twin(operator, example_arguments(operator, torch.float64, seed, **sizes), device)


@every_operator
@every_dtype
def test_odd_addresses_change_nothing_and_nothing_beside_is_written(kernels, operator, dtype):
    aligned = copy_to(example_arguments(operator, dtype, B=2, D=64), kernels.device)
    count = len(operator.signature.specs)
    padded = [torch.nn.functional.pad(t.flatten(), (1, 8), value=7) for t in aligned[:count]]
    shifted = [room[1:-8].view_as(tensor) for room, tensor in zip(padded, aligned, strict=False)]
    operator("native", *aligned)
    operator("native", *shifted, *aligned[count:])
    torch.testing.assert_close(shifted, aligned[:count], rtol=0, atol=0, equal_nan=True)
    assert all(room[0] == 7 and (room[-8:] == 7).all() for room in padded)


@every_operator
def test_thread_count_changes_no_bit(operator):
    results, threads = [], torch.get_num_threads()
    for count in (1, 3):
        results.append(
            example_arguments(operator, torch.float32, B=4, **sizes_near(operator, 5000))
        )
        torch.set_num_threads(count)
        operator("native", *results[-1])
    torch.set_num_threads(threads)
    torch.testing.assert_close(*results, rtol=0, atol=0, equal_nan=True)
