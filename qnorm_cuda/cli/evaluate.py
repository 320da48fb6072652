"""Measure a model's robustness on a data set, and write a report."""

import argparse
import os
import sys
from pathlib import Path

from ..api import Spatial
from ..workflows.evaluation.evaluate import DRAWS, POWERS, STEPS, evaluate
from ..zoo.model_names import FORMS
from .common import add_device_arguments, add_reading_arguments, count, fractions, import_from_here


def add_arguments(parser: argparse.ArgumentParser) -> None:
    add = parser.add_argument
    add("model", help=FORMS)
    add("data", help="a folder of images, an image, an .npz file, mnist or cifar10")
    add("--out", type=Path, metavar="DIR", help="for the report; the same command resumes there")
    add("--limit", type=count, metavar="N", help="measure a random sample of N examples")
    add("--name", help="what the report calls the model")

    add = parser.add_argument_group("what is measured").add_argument
    add("--eps", type=fractions, help="the noise's radius, as 4/255 (0.03); several make a sweep")
    add("--spatial", action="store_true", help="flip, scale, rotate and shift, in place of noise")
    add("--q", type=float, nargs="+", default=POWERS, help="(1 10 100 1000)")
    add("--budget", type=count, help="passes for each example and q (200; 1000 with --spatial)")
    add("--draws", type=count, default=DRAWS, help="for the random accuracy (%(default)s)")
    add("--steps", type=count, default=STEPS, help="of the attack (%(default)s)")
    add("--seed", type=int, default=0, help="for the sample and the perturbations (0)")

    add = parser.add_argument_group("reading the model and the data").add_argument
    add("--weights", type=Path, metavar="FILE", help="a checkpoint to load into the model")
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


def run(arguments: argparse.Namespace) -> int:
    options = dict(vars(arguments))
    del options["run"]
    options["perturbation"] = Spatial() if options.pop("spatial") else None
    options["progress"] = not options.pop("quiet")
    if sizes := options.pop("eps"):
        options |= {"eps": sizes[0]} if len(sizes) == 1 else {"sweep": sizes}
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
