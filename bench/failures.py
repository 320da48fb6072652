"""How accurate `failure_probability` and `cvar` are. Long references are kept in OUT.

python -m bench.failures exact
python -m bench.failures published OUTSIDE DATA       # with multilevel splitting as the peer
python -m bench.failures cnn MODEL.pth DATA OUT [FIRST_DIGIT]
"""

import math
import sys
import warnings
from pathlib import Path

import torch

import qnorm_cuda as qn
from qnorm_cuda.zoo.checkpoints import load_network
from qnorm_cuda.zoo.networks import place

from . import exact_tails, outside
from .networks import read_mnist
from .peer_splitting import splitting
from .store import remembered

DEVICE = torch.device("cuda" if torch.cuda.is_available() else "cpu")
RUNS, DIGITS = 20, 32
CHANCES = (0.5, 1e-2, 1e-6, 1e-15, 1e-30)
PUBLISHED = {0: (0.18, 1.95e-7), 1: (0.2, 6.65e-18)}  # by test image: eps, and the chance


def relative_error(values: torch.Tensor, exact: float) -> str:
    return f"{(values / exact - 1).abs().mean():.1%}"


def exact() -> None:
    for noise in exact_tails.NOISES:
        for rivals in (1, 3):
            cells, missed = [], torch.zeros(2)
            for chance in CHANCES:
                target = exact_tails.failing(noise, chance, rivals, seed=1)
                found = qn.failure_probability(*target.copies(RUNS), **target.options, seed=1)
                cells.append(relative_error(found.value, chance))
                missed[0] += (found.lower_bound() > chance).sum()
                missed[1] += (found.upper_bound() < chance).sum()
            print(f"| {noise} | {rivals} | {' | '.join(cells)} | bounds missed: {missed.tolist()}")
        target = exact_tails.failing(noise, 1e-3, seed=1)
        for alpha in (0.5, 0.05, 1e-6):
            found = qn.cvar(*target.copies(RUNS), alpha, **target.options, seed=1)
            value, quantile = exact_tails.exact_cvar(noise, target.model, alpha)
            errors = (
                relative_error(found.value, value),
                relative_error(found.diagnostics["quantile"], quantile),
            )
            print(f"cvar, {noise}, alpha {alpha:g}: {errors[0]}; its quantile {errors[1]}")


def published(folder: str, data: str) -> None:
    model, (x, y) = outside.two_layer_mnist(Path(folder)), read_mnist(Path(data), train=False)
    for image, (eps, chance) in PUBLISHED.items():
        one = x[image, None], y[image, None]
        values = torch.cat(
            [
                qn.failure_probability(model, *one, eps=eps, seed=100 + seed).value
                for seed in range(RUNS)
            ]
        )
        print(f"image {image}: {relative_error(values, chance)}, mean {values.mean():.3g}")
        levels = math.ceil(-math.log10(chance))
        # Its levels are counted from the true answer, so that it can use all the calls it has.
        for calls, moves in ((4000, 2), (4000, 5), (4000, 10), (400_000, 50)):
            torch.manual_seed(0)
            particles = calls // (1 + moves * (levels + 1))
            runs = [
                splitting(model, x[image], int(y[image]), eps, particles, moves, calls)[0]
                for _ in range(RUNS if calls < 10**5 else 4)
            ]
            error = relative_error(torch.tensor(runs), chance)
            print(f"  splitting in {calls} calls, {moves} moves a level: {error}", flush=True)


def cnn(file: str, data: str, out: str, first: str = "0") -> None:
    model, digits = place(load_network(Path(file)), DEVICE), slice(int(first), int(first) + DIGITS)
    x, y = (part[digits] for part in read_mnist(Path(data), train=False))

    def run(
        name: str, method: qn.Adaptive | qn.MonteCarlo, seed: int, rows: object
    ) -> torch.Tensor:
        def compute() -> torch.Tensor:
            found = qn.failure_probability(
                model, x[rows], y[rows], eps=0.3, method=method, seed=seed
            )
            return torch.stack([found.log_value, found.stderr]).cpu()

        return remembered(Path(out), f"{name} from {first}", compute)

    long = run("long", qn.Adaptive(30_000), 101, slice(None))
    # A million draws take a minute a digit, so they go only where a failure is within reach.
    plain = run("screen", qn.MonteCarlo(30_000), 99, slice(None))
    is_near = (plain[0] > -math.inf) | (long[0] > math.log(1e-5))
    plain[:, is_near] = run("plain", qn.MonteCarlo(10**6), 100, is_near)
    is_seen = plain[0] >= math.log(100 / 10**6)
    print(f"chances from {long[0].min().exp():.0e} to {long[0].max().exp():.0e}")
    for seed in range(3):
        found = qn.failure_probability(model, x, y, eps=0.3, seed=seed)
        log_value, stderr, flagged = (
            t.cpu() for t in (found.log_value, found.stderr, found.flagged)
        )
        gaps = ((log_value - plain[0]) / stderr.hypot(plain[1])).nan_to_num()[is_seen].abs()
        is_far = ~((log_value - long[0]).abs() <= math.log(3))
        print(
            f"seed {seed}: {len(gaps)} seen by plain draws, at most {gaps.max():.1f} standard "
            f"errors apart; {(~is_far).sum()} within a factor of 3, {(flagged & ~is_far).sum()} of "
            f"them flagged; {(flagged & is_far).sum()} of the other {is_far.sum()} flagged"
        )


if __name__ == "__main__":
    warnings.simplefilter("ignore", qn.QNormWarning)
    {"exact": exact, "published": published, "cnn": cnn}[sys.argv[1]](*sys.argv[2:])
