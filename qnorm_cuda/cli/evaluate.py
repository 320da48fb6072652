"""Measure a model's robustness on a data set, and write a report."""

import argparse
import functools
import os
import sys
from dataclasses import fields
from pathlib import Path
from typing import Any

from ..api import DEFAULT_EPS, Gaussian, L2Ball, LinfBall, Spatial
from ..messages import UsageError
from ..workflows.evaluation.evaluate import evaluate
from ..workflows.evaluation.measurements import KINDS, NAMES
from ..zoo.model_names import FORMS
from .common import (
    add_device_arguments,
    add_reading_arguments,
    count,
    fraction,
    fractions,
    import_from_here,
)

NOISES: dict[str, Any] = {
    "linf": float,
    "linf-clamped": functools.partial(LinfBall, clamp=True),
    "l2": L2Ball,
    "gaussian": Gaussian,
}
LISTS: dict[str, dict[str, Any]] = {"q": {"type": float, "nargs": "+"}, "rho": {"type": fractions}}


def add_arguments(parser: argparse.ArgumentParser) -> None:
    add = parser.add_argument
    add("model", help=FORMS)
    add("data", help="a folder of images, an image, an .npz or .npy file, mnist or cifar10")
    add("--out", type=Path, metavar="DIR", help="for the report; the same command resumes there")
    add("--limit", type=count, metavar="N", help="measure a random sample of N examples")
    add("--save-inputs", action="store_true", help="write the adversarial inputs to inputs.npz")
    add("--name", help="what the report calls the model")

    add = parser.add_argument_group("what is measured").add_argument
    add("--eps", type=fractions, help="the noise's radius, as 4/255 (0.03); several make a sweep")
    add("--sigma", type=fractions, help="the deviation of Gaussian noise; several make a sweep")
    add("--noise", choices=NOISES, help="(linf, or gaussian with --sigma)")
    add("--spatial", action="store_true", help="flip, scale, rotate and shift, in place of noise")
    add("--seed", type=int, default=0, help="for the sample and the perturbations (0)")
    add("--measure", nargs="+", choices=NAMES, help="(qnorm attack); a folder gains new ones")
    add("--risks", action="store_true", help="add the chance of failure, ProbAcc and CVaR")

    for name in NAMES:
        add = parser.add_argument_group(f"settings of {name}").add_argument
        own = {
            f.name: f for kind in KINDS.values() if kind.asked_as == name for f in fields(kind)[1:]
        }
        for setting in own.values():
            form = LISTS.get(setting.name, {"type": count if setting.type is int else fraction})
            add(f"--{setting.name.replace('_', '-')}", **form, help=setting.metadata["help"])

    add = parser.add_argument_group("reading the model and the data").add_argument
    add("--weights", type=Path, metavar="FILE", help="a checkpoint to load, or FILE:KEY")
    add_reading_arguments(add)
    add("--data", dest="root", type=Path, metavar="DIR", help="mnist or cifar10; else downloaded")
    add("--split", choices=("test", "train"), default="test", help="(test)")

    add = parser.add_argument_group("running").add_argument
    add_device_arguments(add)
    add("--batch-size", type=count, metavar="N", help="the most inputs in one model call")
    add("--backend", choices=("auto", "native", "torch"), default="auto", help="(auto)")
    add("--compile", action="store_true", help="call the model through torch.compile")
    add("--precision", choices=("full", "bf16"), default="full", help="of the searches (full)")
    add("--quiet", action="store_true", help="print neither the cost nor the progress")


def noise_options(
    noise: str | None, eps: list[float] | None, sigma: list[float] | None, spatial: bool
) -> dict[str, Any]:
    if spatial:
        if noise or eps or sigma:
            raise UsageError("give eps or sigma for noise, or --spatial in its place, but not both")
        return {"perturbation": Spatial()}
    noise = noise or ("gaussian" if sigma else "linf")
    flag, sizes, stray = ("--sigma", sigma, eps) if noise == "gaussian" else ("--eps", eps, sigma)
    if stray or not (sizes or noise.startswith("linf")):
        raise UsageError(f"give the size of {noise} noise with {flag} alone, as in {flag} 0.25")
    first, *others = values = [NOISES[noise](size) for size in sizes or [DEFAULT_EPS]]
    return {"sweep": values} if others else {"eps" if noise == "linf" else "perturbation": first}


def run(arguments: argparse.Namespace) -> int:
    options = dict(vars(arguments))
    del options["run"]
    options |= noise_options(*map(options.pop, ("noise", "eps", "sigma", "spatial")))
    options["progress"] = not options.pop("quiet")
    import_from_here()
    is_first, out = os.environ.get("RANK", "0") == "0", arguments.out
    if out is None and options["progress"]:
        print("With no --out there is no report, and a stopped run is lost.", file=sys.stderr)
    try:
        evaluation = evaluate(**options)
    except KeyboardInterrupt:
        if out is not None and is_first:
            print(f"\nStopped. The same command goes on from what is in {out}.", file=sys.stderr)
        raise
    if is_first:
        print(f"\n{evaluation}")
        if out is not None:
            others = "results.json and examples.csv"
            if "sweep" in options:
                others = "table.csv and a folder for each value"
            print(f"\nThe report is {out / 'report.html'}, beside {others}.")
    return 0
