"""The estimators against their floor on a CPU, at lengths that `make bench` has no time for.

python -m bench.full_length
"""

import functools
import warnings

import torch

import qnorm_cuda as qn

from .speed.floor import BesideFloor, Recording
from .speed.problems import untrained
from .speed.timing import keep_freed_memory

BALL, PAPER = {"eps": 0.3}, {"method": qn.Paper(m=100, L=20)}
CALLS = {
    "ps_hmc, Paper(100, 20)": (qn.ps_hmc, {"q": 100} | BALL | PAPER),
    "ps_hmc": (qn.ps_hmc, {"q": 100} | BALL),
    "mc": (qn.mc, {"q": 100} | BALL),
    "ps_mh, Paper(100, 20)": (qn.ps_mh, {"q": 100} | PAPER),
    "ps_mh": (qn.ps_mh, {"q": 100}),
    "pgd": (qn.pgd, BALL),
}


def main() -> None:
    keep_freed_memory()
    warnings.simplefilter("ignore", qn.QNormWarning)
    device = torch.device("cpu")
    problem = untrained("mnist", device).in_channels_last()
    for name, (estimator, settings) in CALLS.items():
        work = functools.partial(estimator, *problem.arguments, **settings)
        recording = Recording(problem.model, work)
        timed = BesideFloor(recording, recording, device)
        timed.lap()
        ratio = timed.times_as_long_as(timed.floor)
        print(f"{name}: {timed.median:.1f} s, {ratio:.2f}× the floor", flush=True)


if __name__ == "__main__":
    main()
