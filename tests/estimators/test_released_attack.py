import pytest
import torch
from torch.nn.functional import cross_entropy

import qnorm_cuda as qn
from qnorm_cuda.ops.random import Streams, uniforms

from ..models import small_problem


def test_it_follows_the_description_of_the_authors_code(device):
    model, x, y = small_problem(device)
    model, x, eps, steps = model.double(), x.double(), 0.3, 8
    counter = Streams(3, torch.arange(len(x), device=device)).take(1)
    delta = eps * (2 * uniforms(counter, x[0].numel(), x.dtype).view_as(x) - 1)
    for _ in range(steps):
        loss = cross_entropy(model((x + delta.requires_grad_()).clamp(0, 1)), y)
        step = 2.5 * eps / steps * torch.autograd.grad(loss, delta)[0].sign()
        delta = (delta.detach() + step).clamp(-eps, eps)

    found = qn.pgd(model, x, y, eps=eps, steps=steps, variant="released", seed=3)
    torch.testing.assert_close(found.worst_input, x + delta)
    torch.testing.assert_close(found.value, cross_entropy(model(x + delta), y, reduction="none"))
    assert found.robust_accuracy == (model(x + delta).argmax(1) == y).float().mean()
    assert found.worst_input.min() < 0
    assert found.settings["variant"] == "released"


def test_it_is_weaker_on_a_model_that_clamps():
    model, x, y = small_problem()
    released, projected = (
        qn.pgd(lambda x: model(x.clamp(0, 1)), x.round(), y, eps=0.3, steps=20, variant=variant)
        for variant in ("released", "projected")
    )
    assert (released.value < projected.value).all()
    with pytest.raises(ValueError, match="'projected', 'released'"):
        qn.pgd(model, x, y, variant="madry")
