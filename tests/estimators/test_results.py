"""What every estimator promises of its result: its shape, its cost, and that it repeats."""

import pytest
import torch
from torch.utils._python_dispatch import TorchDispatchMode
from torch.utils.weak import WeakIdKeyDictionary

import qnorm_cuda as qn
from bench.counting import PassCounter
from qnorm_cuda.methods import plan

from ..models import small_problem
from .checks import assert_same


def test_a_seed_gives_the_same_bits_and_spares_the_global_generator(estimator):
    problem = small_problem()
    state = torch.get_rng_state()
    first, again, other = (estimator(*problem, seed=seed) for seed in (2**64 - 1, 2**64 - 1, 2))
    assert torch.equal(state, torch.get_rng_state())
    assert torch.equal(first.log_value, again.log_value)
    assert torch.equal(first.worst_input, again.worst_input)
    assert not torch.equal(first.worst_input, other.worst_input)


def test_without_a_seed_the_global_generator_governs(estimator):
    problem = small_problem()
    torch.manual_seed(5)
    first, second = estimator(*problem, seed=None), estimator(*problem, seed=None)
    torch.manual_seed(5)
    assert torch.equal(estimator(*problem, seed=None).worst_input, first.worst_input)
    assert not torch.equal(first.worst_input, second.worst_input)
    repeated = estimator(*problem, seed=second.settings["seed"])
    assert torch.equal(repeated.worst_input, second.worst_input)


def test_batching_changes_nothing(estimator, problem):
    model, x, y = problem
    whole, counted = estimator(model, x, y), PassCounter(model)
    assert_same(estimator(counted, x, y, batch_size=3), whole)
    assert counted.largest_batch == 3
    part = estimator(model, x[2:], y[2:], index=[2, 3])
    torch.testing.assert_close(part.log_value, whole.log_value[2:], rtol=1e-4, atol=1e-4)


def test_the_twin_gives_the_kernels_result(estimator, problem):
    native, twin = (estimator(*problem, backend=backend) for backend in ("native", "torch"))
    assert (native.backend, twin.backend) == ("native", "torch")
    assert_same(native, twin)


def test_the_emulated_cuda_kernels_give_the_twins_result(estimator, emulated):
    problem = small_problem(examples=2)
    assert_same(estimator(*problem, backend="native"), estimator(*problem, backend="torch"))


def test_passes_are_what_the_model_saw(estimator, problem):
    model, x, y = problem
    counted = PassCounter(model)
    assert estimator(counted, x, y).passes == counted.passes / len(x)


def test_a_sequence_of_q(q_estimator, problem):
    found = q_estimator(*problem, q=[1, 2.5, float("inf")], batch_size=3)
    assert found.q == (1, 2.5, float("inf"))
    assert found.value.shape == found.flagged.shape == (3, 4)
    assert [line.split()[0] for line in str(found).splitlines()[2:5]] == ["Z_1", "Z_2.5", "Z_inf"]
    with pytest.raises(TypeError, match="one q"):
        float(found)


def test_the_summary_and_the_progress_bar(estimator, problem, capsys):
    found = estimator(*problem, progress=True)
    assert float(found) == pytest.approx(found.value.mean().item())
    assert f"{float(found):.4g}" in str(found)
    assert "100%" in capsys.readouterr().err


class PeakMemory(TorchDispatchMode):
    """The most bytes held at once by tensors made inside it."""

    def __init__(self):
        super().__init__()
        self.alive, self.peak = WeakIdKeyDictionary(), 0

    def __torch_dispatch__(self, function, types, args=(), kwargs=None):
        result = function(*args, **(kwargs or {}))
        if isinstance(result, torch.Tensor):
            self.alive[result.untyped_storage()] = result.untyped_storage().nbytes()
            self.peak = max(self.peak, sum(self.alive.values()))
        return result


@pytest.mark.filterwarnings("ignore:ps_.*rising")
@pytest.mark.parametrize(
    "run",
    [
        lambda problem, n: qn.mc(*problem, [1, 10], m=n),
        lambda problem, n: qn.ps_hmc(*problem, 10, method=qn.Paper(m=n, L=1)),
        lambda problem, n: qn.pgd(*problem, steps=n),
    ],
    ids=["mc", "paper", "pgd"],
)
def test_memory_does_not_grow_with_the_work(run):
    model = torch.nn.Sequential(torch.nn.Flatten(), torch.nn.Linear(3000, 4))
    problem = model, torch.rand(4, 3, 25, 40), torch.arange(4)
    peaks = []
    for work in (10, 1000):
        with PeakMemory() as memory:
            run(problem, work)
        peaks.append(memory.peak)
    assert 48_000 < peaks[1] < 1.02 * peaks[0]


@pytest.mark.parametrize(("estimator", "q"), [(qn.ps_hmc, 1), (qn.ps_hmc, 100), (qn.ps_mh, 100)])
def test_memory_does_not_grow_once_the_search_is_as_wide_as_it_gets(estimator, q, monkeypatch):
    monkeypatch.setattr(plan, "MOST_HELD", 1)
    model = torch.nn.Sequential(torch.nn.Flatten(), torch.nn.Linear(3000, 4))
    problem = model, torch.rand(2, 3, 25, 40), torch.arange(2)
    peaks = []
    for budget in (2500, 6000):
        with PeakMemory() as memory:
            estimator(*problem, q, method=qn.Adaptive(budget), seed=0)
        peaks.append(memory.peak)
    assert 48_000 < peaks[1] < 1.02 * peaks[0]
