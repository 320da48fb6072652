"""mc, Paper and pgd on targets whose answers are known."""

import math

import pytest
import torch

import qnorm_cuda as qn
from bench.exact import linear_modes, small_network
from qnorm_cuda.methods import paper

from ..models import small_problem
from .checks import assert_unbiased, repeated


def test_the_two_kinds_of_exact_answer_agree():
    modes = linear_modes(2, size=2, scale=3.0)
    quadrature = type(small_network())(modes.model, modes.x, modes.eps)
    for q in (1, 10, 1000):
        torch.testing.assert_close(quadrature.log_z(q), modes.log_z(q), rtol=0, atol=1e-4)


@pytest.mark.parametrize("q", [0.5, 1, 3])
def test_mc_is_unbiased_and_knows_its_error(device, q):
    found, exact = repeated(qn.mc, small_network(), q, device, m=200)
    assert_unbiased((q * (found.log_value - exact)).expm1())
    assert ((found.log_value - exact) / found.stderr).std().item() == pytest.approx(1, abs=0.2)
    assert (found.lower_bound(0.95).log() <= exact).all()


def test_mc_flags_a_q_that_it_cannot_reach():
    target = linear_modes(2)
    found = qn.mc(target.model, target.x, target.y, [1, 1000], eps=target.eps, m=200)
    assert found.flags["few_draws"].tolist() == [[False] * 8, [True] * 8]
    alone = qn.mc(
        target.model, target.x, target.y, 1, eps=target.eps, m=200, seed=found.settings["seed"]
    )
    assert torch.equal(alone.log_value, found.log_value[0])


def paper_errors(device):
    # A slow path with long moves, on which the published estimator's lag is negligible.
    method = qn.Paper(m=600, L=3, rho=3.0)
    found, exact = repeated(
        qn.ps_hmc, linear_modes(2, size=4, scale=1.5), 4, device, 20, method=method
    )
    return found.log_value - exact


def test_paper_converges_to_the_exact_value(device):
    assert_unbiased(paper_errors(device))


def test_paper_with_a_wrong_schedule_does_not(monkeypatch):
    start = paper.Ladder.__init__
    monkeypatch.setattr(
        paper.Ladder, "__init__", lambda self, c, q, *rest: start(self, c, [0.8 * q[0]], *rest)
    )
    with pytest.raises(AssertionError):
        assert_unbiased(paper_errors("cpu"))


def test_paper_reads_as_low_as_published_on_two_modes():
    found, exact = repeated(qn.ps_hmc, linear_modes(2), 1000, "cpu", copies=1, method=qn.Paper())
    assert (exact - found.log_value).mean().item() == pytest.approx(6.0, abs=1.0)
    with pytest.raises(ValueError, match="no bound"):
        found.lower_bound()


def test_papers_default_rho_is_that_of_the_nearest_q():
    assert [qn.Paper().rho_at(q) for q in (0.1, 31, 32, 316, 317, 1e6)] == [
        0.6,
        0.6,
        0.4,
        0.4,
        0.2,
        0.2,
    ]


def test_a_step_too_large_for_any_move_gives_flags_and_one_warning():
    target, method = linear_modes(2), qn.Paper(m=10, L=2, rho=1000.0)
    with pytest.warns(
        qn.QNormWarning, match="8 of 8 examples accepted almost no moves.*rho"
    ) as caught:
        found = qn.ps_hmc(
            target.model, target.x, target.y, [100, 1000], eps=0.3, method=method, batch_size=3
        )
    assert len(caught) == 1
    assert found.flags["stuck"].all()


def test_pgd_finds_the_corner_of_a_linear_model(device):
    target = linear_modes(1)
    lower, upper = target.corners()
    v = target.model.weight[1].double()
    found = qn.pgd(target.model.to(device), target.x, target.y, eps=target.eps, steps=10)
    torch.testing.assert_close(
        found.log_value.cpu(), (torch.where(v > 0, upper, lower) @ v - 70).float()
    )
    assert found.robust_accuracy == 1


def test_pgd_keeps_the_best_iterate_and_restarts_help():
    def bumps(x):
        return (40 * x).sin().sum(1) + x.sum(1)

    seen, x, y = [], torch.full((50, 1), 0.5), torch.zeros(50)
    once = qn.pgd(
        lambda x: seen.append(bumps(x).detach()) or bumps(x), x, y, eps=0.3, steps=9, seed=0
    )
    seen = [seen[0], *seen[-10:]]  # the clean input and the iterates, without the model's check
    torch.testing.assert_close(once.value, torch.nn.functional.softplus(torch.stack(seen).amax(0)))
    assert (seen[-1] < torch.stack(seen).amax(0)).any()
    often = qn.pgd(bumps, x, y, eps=0.3, steps=9, restarts=11, seed=0)
    assert (often.value >= once.value).all()
    assert float(often) > float(once) + 0.05


def test_robust_accuracy_counts_the_examples_with_a_margin():
    x = torch.tensor([[0.1], [0.3], [0.45], [0.7]])
    found = qn.pgd(lambda x: x - 0.5, x, torch.zeros(4), eps=0.1, steps=5)
    assert found.diagnostics["robust"].tolist() == [True, True, False, False]
    assert found.robust_accuracy == 0.5
    assert found.q == math.inf
    assert qn.mc(*small_problem(), 1, m=2).robust_accuracy is None
