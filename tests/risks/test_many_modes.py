"""The search finds every way to fail, or says that it has not."""

import math

import pytest
import torch
from scipy import stats

import qnorm_cuda as qn
from bench.many_modes import NOISES, TUNED_ON
from qnorm_cuda.methods import plan, search, tails
from qnorm_cuda.methods.rules import starts, tilting
from qnorm_cuda.ops.candidates import merge_tilts

from ..estimators.checks import assert_unbiased

pytestmark = pytest.mark.filterwarnings("ignore:(failure_probability|cvar|ps_hmc).*examples")
GAUSSIAN = {"perturbation": qn.Gaussian(1.0), "bounds": None, "seed": 0}


def under_gaussian(estimator, margins, size, runs=12, **options):
    def model(x):
        return torch.nn.functional.pad(margins(x).view(len(x), -1), (1, 0))

    x, y = torch.zeros(runs, size), torch.zeros(runs, dtype=torch.int64)
    return estimator(model, x, y, batch_size=2048, **GAUSSIAN, **options)


def ratios(name, noise):
    problem, options = TUNED_ON[name].call(noise, runs=12)
    found = qn.failure_probability(*problem, **options, seed=0, batch_size=2048)
    return found.value / TUNED_ON[name].chance(noise)


@pytest.mark.parametrize("noise", NOISES)
@pytest.mark.parametrize("name", ["triangle", "pooled four times", "exponential on the far side"])
def test_several_modes_are_all_counted(name, noise):
    errors = ratios(name, noise) - 1
    assert_unbiased(errors)
    assert errors.abs().median() < 0.1


def test_a_steep_mode_beside_a_shallow_one_is_found_only_by_wide_starts(monkeypatch):
    assert (ratios("unequal slopes", "gaussian") - 1).abs().median() < 0.15
    monkeypatch.setattr(starts, "WIDEST", 1)
    assert ratios("unequal slopes", "gaussian").median() < 0.4


@pytest.mark.parametrize(
    ("margins", "size"), [(lambda x: x - 4.8, 150), (lambda x: x.square().sum(1) - 60, 12)]
)
def test_countless_modes_are_flagged_as_unseen(margins, size):
    found = under_gaussian(qn.failure_probability, margins, size)
    assert found.flags["unseen"].all()
    assert (found.diagnostics["unseen"] > tails.MOST_UNSEEN).all()


def test_a_narrow_curved_region_is_reached_by_ascent():
    found = under_gaussian(qn.failure_probability, lambda x: x[:, 0] - 3.5 - 8 * x[:, 1] ** 2, 2)
    across = torch.linspace(-3, 3, 6001).double()
    exact = (stats.norm.pdf(across) * stats.norm.sf(3.5 + 8 * across**2)).sum() / 1000
    assert_unbiased(found.value / exact - 1)
    assert (found.value / exact - 1).abs().mean() < 0.25


def test_cvar_counts_a_steep_loss_far_beyond_its_quantile(monkeypatch):
    def error():
        """The loss is exp(margin) wherever that matters, so the tail's mean has a closed form."""
        found = under_gaussian(qn.cvar, lambda x: 6 * x[:, 0] - 80, 10, alpha=0.1)
        exact = -80 + 6**2 / 2 + stats.norm.logsf(stats.norm.isf(0.1) - 6) - math.log(0.1)
        return (found.log_value - exact).abs().mean()

    assert error() < 0.1
    monkeypatch.setattr(tails, "with_far_losses", lambda scouts, frozen, passes: frozen)
    assert error() > 1


@pytest.mark.parametrize("noise", NOISES)
def test_z_q_adds_up_the_modes_of_one_class(noise):
    problem, options = TUNED_ON["triangle"].call(noise)
    found = qn.ps_hmc(*problem, 10, **options, seed=0, method=qn.Adaptive(600))
    assert (found.log_value - TUNED_ON["triangle"].log_z(noise, 10)).abs().mean() < 0.05


@pytest.mark.parametrize("margins", [lambda x: x[:, 0] ** 3 - 90, lambda x: x[:, 0].exp() - 88.35])
def test_a_convex_margin_neither_runs_away_nor_falls_back(margins):
    found = under_gaussian(qn.failure_probability, margins, 30)
    assert (found.value / stats.norm.sf(90 ** (1 / 3)) - 1).abs().mean() < 0.08


@pytest.mark.parametrize("chance", [1e-3, 1e-5])
def test_a_failure_against_a_wall(chance):
    x, y = torch.full((8, 2), 0.5), torch.zeros(8)
    found = qn.failure_probability(lambda x: 50 * (x[:, 0] - 1 + chance), x, y, eps=0.5, seed=0)
    assert (found.value / chance - 1).abs().mean() < 0.15


def test_a_chance_is_at_most_one():
    found = under_gaussian(qn.failure_probability, lambda x: x[:, 0] + 9, 5, method=qn.Adaptive(60))
    assert found.value.tolist() == pytest.approx([1] * len(found.value), abs=1e-5)
    assert found.value.max() <= 1


@pytest.mark.parametrize("backend", ["native", "torch"])
def test_tilts_that_meet_are_averaged_and_their_finders_counted(backend):
    tilts = torch.tensor([[[5, 0], [0, 5], [5.5, 0.5], [-5, 0]]], dtype=torch.float64)
    values, ones = [[3, 2, 4, 1]], [[1, 1, 1, 1]]
    figures = tilts.new_tensor(
        [[[0, 1, 2, 3]], values, values, [[1, 1, 2, 1]], [[1, 1, 3, 1]], ones, ones]
    )
    products, merged, mixing = tilts @ tilts.mT, torch.empty_like(figures), tilts.new_empty(1, 4, 4)
    merge_tilts(backend, products, products, figures, merged, mixing, torch.empty(2, 1, 4).long())
    assert merged[0].tolist() == [[2, 1, 3, 0]]
    assert merged[1].tolist() == [[4, 2, 1, -math.inf]]
    assert merged[3].tolist() == [[3, 1, 1, 0]]
    assert (mixing @ tilts)[0, 0].tolist() == pytest.approx([5.125, 0.125])


def test_halving_keeps_the_best_and_spends_what_it_plans():
    class Counting(search.Rule):
        passes = 0

        def start(self, numbers, this):
            value = torch.tensor([list(numbers)], dtype=torch.float64)
            fresh = search.Candidates.new(value[..., None], value.long())._replace(value=value)
            return self.improve(fresh, this.rounds[0])

        def improve(self, field, this):
            self.passes += field.value.shape[1] * this.steps
            return field

    rule, rounds = Counting(), plan.halving(1000, 4, size=10**5)
    last, *_ = search.search(rule, rounds)
    assert rounds.starts > rounds.width
    assert last.target.tolist() == [[rounds.starts - 1]]
    assert 990 < rule.passes == rounds.cost <= 1000


def test_candidates_are_compared_a_few_examples_at_a_time(monkeypatch):
    def estimate():
        pairs.clear()
        found = qn.failure_probability(model, x, y, eps=0.5, method=qn.Adaptive(500), seed=0)
        return found.value, max(pairs)

    def counted(backend, products, *rest):
        pairs.append(products.numel())
        merge_tilts(backend, products, *rest)

    torch.manual_seed(0)
    model, x, pairs = torch.nn.Linear(4, 3), torch.rand(32, 4), []
    y = model(x).argmax(1)
    monkeypatch.setattr(tilting, "merge_tilts", counted)
    together, all_pairs = estimate()
    monkeypatch.setattr(tilting, "MOST_PAIRS", all_pairs // 8)
    in_groups, most_pairs = estimate()
    assert most_pairs <= all_pairs // 8
    assert together.count_nonzero() > 4
    torch.testing.assert_close(in_groups, together)
