"""Two processes with DDP, over gloo."""

import os
import signal

import pytest
import torch
from torch.nn.functional import cross_entropy
from torch.nn.parallel import DistributedDataParallel

import qnorm_cuda as qn
from qnorm_cuda.workflows.ranks import join_ranks
from qnorm_cuda.workflows.training.trainer import Trainer

from ..models import small_problem
from ..processes import exit_codes, start_ranks
from .runs import KEPT, assert_same_run, metrics, stored, train

pytestmark = pytest.mark.xdist_group("processes")


def users_loop():
    with join_ranks("cpu"):
        group = torch.distributed.group.WORLD
    with join_ranks("cpu") as ranks:
        assert torch.distributed.group.WORLD is group  # torchrun's store can serve only one
        torch.manual_seed(0)
        network, x, y = small_problem()
        noise = qn.QNormLoss(10, seed=0)(network, x, y).item()
        assert len(set(ranks.gather(noise))) == 2

        model = DistributedDataParallel(network.train())
        optimiser = torch.optim.SGD(model.parameters(), lr=0.1)
        x = x * (1 + ranks.rank) / 2
        robust = qn.QNormLoss(10, method=qn.Adaptive(3))
        chunked = qn.QNormLoss(10, method=qn.MonteCarlo(3), batch_size=4)

        kept = qn.QNormLoss(10, examples=9, seed=0)
        share = torch.arange(4 - ranks.rank) + 4 * ranks.rank  # of unequal sizes

        def accumulated():
            with model.no_sync():
                robust(model, x, y).backward()
            return robust(model, x, y)

        for total in 2 * [
            lambda: cross_entropy(model(x), y) + robust(model, x, y),
            lambda: robust(model, x, y) + cross_entropy(model(x), y),
            lambda: chunked(model, x, y) + robust(model, x, y),
            lambda: robust(torch.compile(model, backend="eager"), x, y),
            accumulated,
            lambda: (
                cross_entropy(model(x), y) + kept(model, x[share % 4], y[share % 4], index=share)
            ),
        ]:
            optimiser.zero_grad()
            total().backward()
            assert all(parameter.grad is not None for parameter in model.parameters())
            optimiser.step()
            torch.testing.assert_close(*ranks.gather([*network.parameters()]), rtol=0, atol=0)

        tilts = kept.state_dict()["tilts"]
        assert tilts.any(1).tolist() == [True] * 7 + [False] * 2
        assert torch.equal(*ranks.gather(tilts))

        with pytest.raises(ValueError, match="as many batches"), model.join():
            kept(model, x[:2], y[:2], index=[0, 1])

        plain = network.eval()
        ended = torch.nn.Sequential(plain, torch.nn.Softmax(1))
        ended = DistributedDataParallel(ended, find_unused_parameters=True)  # which copies outputs
        with torch.no_grad():
            expected = robust(plain, x, y, advance=False)
        assert robust(ended, x, y) == expected

        robust(model.eval(), x, y)  # the buffers are still broadcast
        torch.testing.assert_close(*ranks.gather(network.state_dict()), rtol=0, atol=0)


def test_a_users_loop_with_batch_norm_and_two_losses():
    assert exit_codes(*start_ranks(2, users_loop)) == [0, 0]


def train_and_compare(stop_at, *arguments):
    """After every step the ranks must hold the same state. Only the second gets the signal."""
    step = Trainer.step

    def checked(trainer):
        loss = step(trainer)
        states = trainer.ranks.gather(trainer.network.state_dict() | trainer.objective.state_dict())
        torch.testing.assert_close(*states, rtol=0, atol=0)
        if trainer.progress.step == stop_at and not trainer.ranks.is_first:
            os.kill(os.getpid(), signal.SIGTERM)
        return loss

    Trainer.step = checked
    return train(*arguments)


def test_two_ranks_train_stop_and_resume(data, tmp_path):
    def run(folder, *flags, stop_at=None):
        # 37 images make a last batch of one, which leaves a rank with nothing.
        arguments = (data, tmp_path / folder, "--validation", 3, "--augment", KEPT, *flags)
        return exit_codes(*start_ranks(2, train_and_compare, stop_at, *arguments))

    assert run("alone") == [0, 0]
    assert run("stopped", stop_at=5) == [143, 143]
    assert stored(tmp_path / "stopped", "checkpoint.pth")["progress"]["step"] == 5
    assert run("stopped", "--lr", 1) == [2, 2]
    assert run("stopped") == [0, 0]
    assert_same_run(tmp_path / "stopped", tmp_path / "alone")


def test_two_ranks_agree_with_one_where_there_are_no_batch_statistics(data, tmp_path):
    flags = ("--dataset", "mnist", "--objective", "mc", "--m", 2, "--limit", 13, "--epochs", 1)
    assert exit_codes(*start_ranks(2, train, data, tmp_path / "two", *flags)) == [0, 0]
    assert train(data, tmp_path / "one", *flags) == 0
    torch.testing.assert_close(*(stored(tmp_path / name)["model"] for name in ("one", "two")))
    assert metrics(tmp_path / "two")[0] == pytest.approx(metrics(tmp_path / "one")[0], rel=1e-5)
