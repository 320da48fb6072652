"""What a whole default call launches beside the model, which is the same on any machine."""

import statistics
from functools import partial

import pytest
import torch

import qnorm_cuda as qn

from .counts import Counts
from .tags import CUDA

pytestmark = pytest.mark.filterwarnings("ignore::qnorm_cuda.QNormWarning")


class Tallied:
    """A 784-200-10 network that counts its own launches, its backward's too."""

    def __init__(self, pretend):
        self.own, self.rows = Counts(), []
        first, second = torch.randn(784, 200).to(CUDA) / 28, torch.randn(200, 10).to(CUDA) / 14

        class Network(torch.autograd.Function):
            @staticmethod
            def forward(context, x):
                self.rows.append(len(x))
                with pretend.counting(self.own):
                    context.hidden = (x.flatten(1) @ first).relu()
                    return context.hidden @ second

            @staticmethod
            def backward(context, upstream):
                with pretend.counting(self.own):
                    hidden = (upstream @ second.T) * (context.hidden > 0)
                    return (hidden @ first.T).view(-1, 1, 28, 28)

        self.network = Network

    def __call__(self, x):
        return self.network.apply(x)

    def forget(self):
        self.own.launches.clear()
        self.rows.clear()


def warmed_up(call, examples, pretend):
    """The first use of a GPU checks the kernels, and that of a loss checks the model."""
    model, x = Tallied(pretend), torch.rand(examples, 1, 28, 28).to(CUDA)
    given = model, x, model(x).argmax(1)
    if isinstance(call, qn.QNormLoss):
        call(*given)
    qn.mc(*given, 1, eps=0.3, m=1)
    model.forget()
    return given


def default_call(name):
    return {
        "ps_hmc": partial(qn.ps_hmc, q=100, eps=0.3),
        "ps_mh": partial(qn.ps_mh, q=100),
        "mc": partial(qn.mc, q=100, eps=0.3),
        "attack": partial(qn.attack, eps=0.002),
        "min_distance": partial(qn.min_distance, norm=2),
        "failure_probability": partial(qn.failure_probability, eps=0.03),
        "QNormLoss": qn.QNormLoss(100, eps=0.3),
    }[name]


def launches_a_call(call, pretend):
    """Ours for each model call, and the waits inside steps."""
    model, *examples = warmed_up(call, 8, pretend)
    with pretend.counting() as whole, pretend.counting_steps() as steps:
        call(model, *examples)
    return (whole.launches - model.own.launches).total() / len(model.rows), steps.waits


MOST_LAUNCHES = {"ps_hmc": 9, "ps_mh": 10, "attack": 9, "min_distance": 9, "failure_probability": 9}


@pytest.mark.parametrize(("name", "most"), MOST_LAUNCHES.items())
def test_launches_stay_few_and_no_step_waits(name, most, pretend):
    launches, waits = launches_a_call(default_call(name), pretend)
    assert launches <= most
    assert not waits


def test_a_training_step_waits_only_to_check_its_first_outputs_and_labels(pretend):
    launches, waits = launches_a_call(default_call("QNormLoss"), pretend)
    assert launches <= 9
    assert waits == launches_a_call(qn.QNormLoss(100, eps=0.3, method=qn.Adaptive(20)), pretend)[1]


@pytest.mark.parametrize(
    ("name", "least"), [("ps_hmc", 3), ("ps_mh", 30), ("mc", 400), ("failure_probability", 5)]
)
def test_a_lone_examples_independent_draws_share_calls(name, least, pretend):
    model, *examples = warmed_up(call := default_call(name), 1, pretend)
    call(model, *examples)
    assert statistics.mean(model.rows) >= least
