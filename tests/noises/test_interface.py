"""What each noise may be used with, what a result says of it, and that none slows a GPU."""

import math
import pickle

import pytest
import torch

import qnorm_cuda as qn
from qnorm_cuda.model import graphs

from ..emulator.graphs import EmulatedRecorder
from ..models import quick, small_problem
from ..pretend.calls import FLAGS, assert_agree, moved
from ..pretend.gpu import plain_cpu
from ..pretend.tags import CUDA

pytestmark = pytest.mark.filterwarnings(FLAGS)


def tint(images, u):
    return images * u.view(-1, 3, 1, 1)


def through_numpy(images, u):
    return images * torch.from_numpy(u.numpy()).view(-1, 3, 1, 1)


GAUSSIAN, BALL, CLAMPED = qn.Gaussian(0.1), qn.L2Ball(1.0), qn.LinfBall(0.1, clamp=True)
TINT = qn.Transform(tint, 3, differentiable=True)
CALLS = {
    "gaussian": quick(qn.ps_hmc, q=[1, 20], method=qn.Adaptive(50), perturbation=GAUSSIAN),
    "l2-annealed": quick(qn.ps_hmc, q=50, method=qn.Adaptive(170), perturbation=BALL),
    "clamped-paper": quick(qn.ps_hmc, q=5, method=qn.Paper(m=7, L=2), perturbation=CLAMPED),
    "transform": quick(qn.ps_hmc, q=[9, math.inf], method=qn.Adaptive(40), perturbation=TINT),
    "mc": quick(qn.mc, q=2, m=24, batch_size=16, perturbation=BALL),
    "pgd": quick(qn.pgd, steps=6, restarts=2, perturbation=BALL),
}
every_call = pytest.mark.parametrize("call", CALLS.values(), ids=CALLS)


@every_call
def test_no_step_waits_for_the_gpu(call, pretend):
    with pretend.counting_steps() as steps:
        call(*small_problem(CUDA))
    assert steps.launches
    assert not steps.waits


@every_call
def test_graphs_on_a_gpu_agree_with_the_cpu(call, gpu):
    with plain_cpu():
        expected = call(*(problem := small_problem()))
    assert_agree(call(*moved(problem, gpu), graphs=True), expected)


@every_call
def test_a_replay_gives_the_same_bits(call, monkeypatch):
    recorder, problem = EmulatedRecorder(), small_problem(examples=8)
    monkeypatch.setitem(graphs.RECORDERS, "cpu", lambda device: recorder)
    found, expected = (call(*problem, graphs=on, batch_size=4) for on in (True, False))
    assert recorder.replays > 0
    assert torch.equal(found.log_value, expected.log_value)


@pytest.mark.parametrize("name", ["gaussian", "mc", "pgd"])
def test_the_twins_and_smaller_batches_agree(name):
    problem = small_problem()
    assert_agree(CALLS[name](*problem, backend="torch", batch_size=3), CALLS[name](*problem), 1e-4)


@pytest.mark.parametrize(
    ("options", "text"),
    [
        ({"eps": 0.1}, "LinfBall(eps=0.1), cut to (0, 1)"),
        ({"perturbation": CLAMPED}, "LinfBall(eps=0.1), clamped to (0, 1)"),
        ({"perturbation": GAUSSIAN, "bounds": None}, "Gaussian(sigma=0.1), not clamped"),
        ({"perturbation": BALL}, "L2Ball(eps=1.0), clamped to (0, 1)"),
        ({"perturbation": TINT}, "Transform(tint, dimensions=3), not clamped"),
    ],
)
def test_a_result_says_which_noise_it_used_and_its_settings_repeat_it(options, text, tmp_path):
    found = qn.ps_hmc(*(problem := small_problem()), 2, method=qn.Adaptive(8), **options)
    found.save(tmp_path / "found.npz")
    for copy in (found, pickle.loads(pickle.dumps(found)), qn.load(tmp_path / "found.npz")):
        assert copy.noise == text
        assert text in repr(copy)
    assert torch.equal(qn.ps_hmc(*problem, 2, **found.settings).log_value, found.log_value)


def test_eps_alone_is_the_cut_ball():
    found, named = (
        qn.ps_hmc(*problem, 10, seed=0, method=qn.Adaptive(20), **options)
        for problem in [small_problem()]
        for options in ({"eps": 0.2}, {"perturbation": qn.LinfBall(0.2)})
    )
    assert torch.equal(found.log_value, named.log_value)


@pytest.mark.parametrize("kind", [qn.Gaussian, qn.L2Ball, lambda e: qn.LinfBall(e, clamp=True)])
def test_no_noise_gives_the_clean_loss(kind):
    found = qn.ps_hmc(*small_problem(), [1, 50], perturbation=kind(0.0), seed=0)
    torch.testing.assert_close(found.value, found.clean_loss.expand(2, -1), rtol=1e-3, atol=0)
    assert not found.flagged.any()


def hmc(q=1, **options):
    return lambda problem: qn.ps_hmc(*problem, q, **options)


@pytest.mark.parametrize(
    ("call", "message"),
    [
        (hmc([1, math.inf], perturbation=GAUSSIAN), "unbounded.*no worst case"),
        (lambda p: qn.mc(*p, math.inf, perturbation=GAUSSIAN), "no worst case"),
        (lambda p: qn.pgd(*p, perturbation=GAUSSIAN), "no worst case"),
        (lambda p: qn.QNormLoss(math.inf, perturbation=GAUSSIAN), "no worst case"),
        (lambda p: qn.QNormLoss(1)(*p, perturbation=GAUSSIAN, eps=0.1), "not both"),
        (lambda p: qn.pgd(*p, perturbation=TINT), "ps_mh with q=inf, or ps_hmc"),
        (lambda p: qn.pgd(*p, perturbation=BALL, variant="released"), "ℓ∞ ball alone"),
        (lambda p: qn.ps_mh(*p, 1, perturbation=GAUSSIAN), "use ps_hmc, or mc"),
        (lambda p: qn.QNormLoss(1, perturbation=BALL, method=qn.Paper()), "use Adaptive"),
        (lambda p: qn.LinfBall(0.1, clamp=(0, 1)), "True or False"),
        (hmc(perturbation=BALL, method=qn.Paper()), "use Adaptive"),
        (hmc(perturbation=BALL, eps=0.1), "not both"),
        (hmc(eps=BALL), "as perturbation="),
        (hmc(perturbation=qn.Gaussian(-1)), "sigma must be finite and at least 0"),
        (hmc(perturbation=qn.L2Ball([1, 2])), "eps must be a number, one for each"),
        (hmc(perturbation=qn.Transform(through_numpy, 3)), "no gradient.*Use ps_mh"),
        (hmc(perturbation=qn.Transform(lambda x, u: tint(x, u > 0.5), 3)), "Use ps_mh"),
        (hmc(perturbation=qn.Transform(lambda x, u: x[0], 3)), "^the transform must return"),
    ],
)
def test_what_makes_no_sense_says_why(call, message):
    with pytest.raises((TypeError, ValueError), match=message):
        call(small_problem())


def test_a_transform_whose_gradient_is_zero_is_sent_to_ps_mh():
    steps = qn.Transform(lambda x, u: tint(x, (4 * u).round()), 3)
    with pytest.warns(qn.QNormWarning, match="zero or not finite.*ps_mh"):
        qn.ps_hmc(*small_problem(), 1, perturbation=steps, method=qn.Adaptive(20))


def test_a_sigma_in_the_wrong_units_is_noticed_and_a_wide_l2_ball_is_not():
    with pytest.raises(ValueError, match="Did you mean 25/255"):
        qn.mc(*small_problem(), 1, perturbation=qn.Gaussian(25), m=2)
    qn.mc(*small_problem(), 1, perturbation=qn.L2Ball(3), m=2)


def test_the_loss_differentiates_a_transform_only_when_told_to():
    problem, numpy = small_problem(), qn.Transform(through_numpy, 3)
    assert "MonteCarlo(m=10)" in repr(qn.QNormLoss(5, perturbation=numpy))
    assert qn.QNormLoss(5, perturbation=numpy, method=qn.Adaptive(6))(*problem).isfinite()
    claimed = qn.Transform(through_numpy, 3, differentiable=True)
    with pytest.raises(ValueError, match="leave out differentiable=True"):
        qn.QNormLoss(5, perturbation=claimed)(*problem)


@pytest.mark.parametrize("noise", [GAUSSIAN, BALL, CLAMPED, TINT], ids=lambda n: type(n).__name__)
def test_the_loss_follows_gradients_to_what_ps_hmc_measures(noise):
    model, x, y = small_problem()
    for q in (5, math.inf) if noise.has_worst_case else (5,):
        loss = qn.QNormLoss(q, perturbation=noise, seed=0)
        assert "Adaptive(budget=10)" in repr(loss)
        found = loss(model, x.repeat(25, 1, 1, 1), y.repeat(25))
        expected = qn.ps_hmc(model, x, y, q, perturbation=noise, method=qn.Adaptive(60), seed=0)
        assert found.item() == pytest.approx(float(expected), rel=0.01)
        assert torch.autograd.grad(found, model[0].weight)[0].any()


def test_a_batch_may_bring_its_own_noise():
    problem = small_problem()
    found = qn.QNormLoss(5, eps=0.1, seed=0)(*problem, perturbation=GAUSSIAN)
    assert torch.equal(found, qn.QNormLoss(5, perturbation=GAUSSIAN, seed=0)(*problem))
