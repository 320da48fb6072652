"""How Z_1000 of an ImageNet ResNet-18 grows with the budget, on six photos at 224 pixels.

    python -m bench.large_inputs OUT [--budgets 200 1000] [--photos 0 1] [--device cuda]

It resumes from OUT. A pass takes about a tenth of a second on one core.
"""

import argparse
import functools
import warnings
from pathlib import Path

import qnorm_cuda as qn

from . import networks
from .store import remembered

Q, EPS = 1000, 4 / 255


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("out", type=Path)
    parser.add_argument("--budgets", type=int, nargs="+", default=[30, 200, 1000])
    parser.add_argument("--photos", type=int, nargs="+", choices=range(6), default=range(6))
    parser.add_argument("--seeds", type=int, nargs="+", default=[101])
    parser.add_argument("--device", default="cpu")
    arguments = parser.parse_args()
    warnings.simplefilter("ignore", qn.QNormWarning)
    model, photos = networks.imagenet_photos()
    labels = model(photos).argmax(1)
    model.to(arguments.device)

    def measure(photo: int, budget: int, seed: int) -> tuple[float, bool]:
        x, y = photos[photo, None], labels[photo, None]
        found = qn.ps_hmc(model, x, y, Q, eps=EPS, method=qn.Adaptive(budget), seed=seed)
        return float(found), bool(found.flagged)

    print(f"Z_{Q} of photos {list(arguments.photos)}; * is flagged")
    for budget in arguments.budgets:
        for seed in arguments.seeds:
            print(f"budget {budget:5}, seed {seed}:", end="")
            for photo in arguments.photos:
                run = functools.partial(measure, photo, budget, seed)
                value, flagged = remembered(arguments.out, f"photo {photo} {budget} {seed}", run)
                print(f"{value:9.3f}{'*' if flagged else ' '}", end="", flush=True)
            print()


if __name__ == "__main__":
    main()
