"""Whether the default method's error bars, flags and tolerance can be trusted.

    python -m bench.trust DATA OUT [--parts flags walk spread tolerance] [--calibration]

The flags' constants were chosen on the targets and seeds of --calibration, and no others. OUT keeps
the references.
"""

import argparse
import math
import warnings
from collections import defaultdict
from collections.abc import Iterable
from pathlib import Path

import torch
from torch import Tensor

import qnorm_cuda as qn

from .suite import Case, families, load_case, reference
from .walk_suite import WalkCase, walk_families

POWERS, LOW, GOOD = (10, 100, 1000), math.log(0.9), 0.03


def describe(error: Tensor, flagged: Tensor) -> str:
    """Of log Z_q: how many are low, how many of all are so with no flag, and the false alarms."""
    low, good = error < LOW, error.abs() < GOOD
    return (
        f"{low.float().mean():4.0%} low, {(low & ~flagged).float().mean():5.1%} with no flag; "
        f"flagged {int(flagged[good].sum()):4} of {int(good.sum()):4} within 3% "
        f"({flagged[good].float().mean():.0%})"
    )


def flags(
    cases: Iterable[tuple[str, Case | WalkCase]], seeds: range, data: Path, out: Path
) -> None:
    found = defaultdict(list)
    for family, case in cases:
        is_walk = isinstance(case, WalkCase)
        for q in POWERS:
            truth = case.log_z(q) if is_walk else reference(case, q, data, out)
            for budget in (30, 200, 1000) if is_walk else (30, 200):
                for seed in seeds:
                    estimate = case.estimate(q, qn.Adaptive(budget), seed)
                    pair = estimate.log_value - truth, estimate.flagged
                    found[budget, family].append(pair)
                    found[budget, "~all"].append(pair)
    for (budget, family), pairs in sorted(found.items()):
        print(f"{budget:5} {family:12}", describe(*map(torch.cat, zip(*pairs, strict=True))))


def spread(case: Case, seeds: range) -> None:
    for budget in (30, 200):
        for q in (1, *POWERS):
            found = [case.estimate(q, qn.Adaptive(budget), seed) for seed in seeds]
            sd = torch.stack([each.log_value for each in found]).std(0).mean()
            stderr = torch.stack([each.stderr for each in found]).mean()
            print(f"budget {budget}, q = {q}: spread {sd:.3f}, stderr {stderr:.3f}", flush=True)


def tolerance(case: Case, seeds: range, data: Path, out: Path) -> None:
    for q in (100, 1000):
        truth = reference(case, q, data, out)
        for method in (qn.Adaptive(2000, 0.02), *map(qn.Adaptive, (200, 400, 800))):
            found = [case.estimate(q, method, seed) for seed in seeds]
            errors = torch.stack([each.log_value for each in found]) - truth
            print(
                f"q = {q}, {method}: {(errors > math.log(0.95)).float().mean():.1%} within 5% "
                f"in {sum(each.passes for each in found) / len(found):.0f} passes, "
                f"{torch.cat([each.flagged for each in found]).float().mean():.0%} flagged",
                flush=True,
            )


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("data", type=Path)
    parser.add_argument("out", type=Path)
    parts = ("flags", "walk", "spread", "tolerance")
    parser.add_argument("--parts", nargs="+", choices=parts, default=parts)
    parser.add_argument("--calibration", action="store_true")
    arguments = parser.parse_args()
    warnings.simplefilter("ignore", qn.QNormWarning)
    data, out, held_out = arguments.data, arguments.out, not arguments.calibration
    first = 400 * held_out
    if "flags" in arguments.parts:
        flags(families(data, held_out), range(first, first + 2), data, out)
    if "walk" in arguments.parts:
        flags(walk_families(data, out, held_out), range(first, first + 2), data, out)
    if "spread" in arguments.parts:
        spread(load_case("mnist", data), range(first, first + 4))
    if "tolerance" in arguments.parts:
        tolerance(load_case("mnist", data), range(first, first + 3), data, out)


if __name__ == "__main__":
    main()
