"""The operators as torch sees them, and the checks that stand before their pointers."""

import pytest
import torch

from qnorm_cuda.ops import OPERATORS, native
from qnorm_cuda.ops.box import pgd_step
from qnorm_cuda.ops.selfcheck import copy_to, example_arguments

from .test_against_twins import every_dtype, every_operator


@every_operator
@every_dtype
def test_opcheck(device, operator, dtype):
    arguments = copy_to(example_arguments(operator, dtype, D=37), device)
    results = torch.library.opcheck(getattr(torch.ops.qnorm_cuda, operator.name).default, arguments)
    assert set(results.values()) == {"SUCCESS"}


@every_operator
def test_an_empty_batch_is_no_error(runner, operator):
    arguments = copy_to(example_arguments(operator, torch.float32, B=0), runner.device)
    assert operator(runner.backend, *arguments) is None


@every_operator
def test_written_tensors_get_a_new_version(operator):
    arguments = example_arguments(operator, torch.float32)
    tensors = arguments[: len(operator.signature.specs)]
    before = [tensor._version for tensor in tensors]
    operator("native", *arguments)
    changed = [i for i, tensor in enumerate(tensors) if tensor._version != before[i]]
    assert changed == operator.signature.written


@pytest.mark.parametrize("backend", ["native", "torch"])
@pytest.mark.parametrize(
    ("spoil", "message"),
    [
        (lambda g: g[:, :, 1:], r"gradient must be \(B=3, K=2, D=1030\), got \(3, 2, 1029\)"),
        (lambda g: g[0], r"gradient must be \(B=3, K=2, D=1030\), got \(2, 1030\)"),
        (lambda g: g.double(), "gradient must be torch.float32, got torch.float64"),
        (lambda g: g.mT.contiguous().mT, "gradient must be contiguous"),
        (lambda g: g.to("meta"), "gradient must be on cpu"),
    ],
)
def test_a_bad_tensor_is_named(backend, spoil, message):
    position, gradient, *rest = example_arguments(pgd_step, torch.float32)
    with pytest.raises((TypeError, ValueError), match=message):
        pgd_step(backend, position, spoil(gradient), *rest)


def test_unsafe_memory_is_refused():
    position, gradient, *rest = example_arguments(pgd_step, torch.float32)
    with pytest.raises(ValueError, match="needs its own memory"):
        pgd_step("native", position, position, *rest)
    odd = torch.frombuffer(bytearray(4 * position.numel() + 1), dtype=torch.float32, offset=1)
    with pytest.raises(ValueError, match="not aligned"):
        pgd_step("native", odd.view_as(position), gradient, *rest)
    with pytest.raises(TypeError, match="float32 or float64"):
        pgd_step("native", position.half(), gradient, *rest)


@pytest.mark.parametrize(
    "spoil",
    [
        lambda position, g: g.view(2, 3, -1),
        lambda position, g: g.view(torch.int32),
        lambda position, g: g.mT.contiguous().mT,
        lambda position, g: position,
        lambda position, g: 1,
    ],
)
def test_a_check_that_has_passed_covers_no_other_layout(spoil):
    position, gradient, *rest = example_arguments(pgd_step, torch.float32)
    pgd_step("native", position, gradient, *rest)
    with pytest.raises((TypeError, ValueError, AttributeError)):
        pgd_step("native", position, spoil(position, gradient), *rest)


def test_every_operator_has_all_its_kernels():
    from tests.emulator.build import emulated_kernels

    names = {name.split(".")[1] for name in emulated_kernels()}
    assert names == {*OPERATORS, "planted", "elementary"}


@every_operator
def test_the_kernels_name_their_arguments_as_the_twin_does(operator):
    names = operator.signature.names
    native.check_arguments(operator.name, names)
    with pytest.raises(native.KernelsUnavailable, match="but its twin takes"):
        native.check_arguments(operator.name, [names[1], names[0], *names[2:]])


def test_arguments_go_by_name_in_any_order():
    in_order, by_name = (example_arguments(pgd_step, torch.float32) for _ in range(2))
    named = dict(reversed(list(zip(pgd_step.signature.names, by_name, strict=True))))
    pgd_step("native", *in_order)
    pgd_step("native", **named)
    assert torch.equal(named["position"], in_order[0])
    with pytest.raises(TypeError, match=r"\['step', 'stride'\]"):
        pgd_step("native", step=named.pop("stride"), **named)
