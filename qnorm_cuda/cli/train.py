"""Train the paper's networks by any objective. The same command resumes."""

import argparse
import textwrap
from dataclasses import replace
from pathlib import Path

from ..paper.recipes import RECIPES
from ..workflows.ranks import join_ranks
from ..workflows.training.data import load_splits
from ..workflows.training.run import SAVE_EVERY, train
from .common import add_job_arguments, fraction
from .settings import add_setting_flags, flag_of, read_config, setting_flags


def add_arguments(parser: argparse.ArgumentParser) -> None:
    parser.formatter_class = argparse.RawDescriptionHelpFormatter
    parser.epilog = textwrap.fill(f"recipes: {', '.join(RECIPES)}", break_on_hyphens=False)
    parser.add_argument(
        "recipe", choices=RECIPES, metavar="RECIPE", help="the settings to start from"
    )
    add_job_arguments(parser)
    parser.add_argument("--init", type=Path, metavar="FILE", help="weights to start from")
    parser.add_argument("--config", type=Path, help="a TOML or JSON file of settings")
    parser.add_argument(
        "--save-every",
        type=fraction,
        default=SAVE_EVERY,
        metavar="SECONDS",
        help="between checkpoints, beside one an epoch (%(default)g)",
    )
    add_setting_flags(parser)


def run(arguments: argparse.Namespace) -> int:
    config = read_config(arguments.config) if arguments.config else {}
    settings = replace(RECIPES[arguments.recipe], **config | setting_flags(arguments))
    with join_ranks(arguments.device) as ranks:
        if unused := [
            flag_of(name) for name in setting_flags(arguments) if not settings.uses(name)
        ]:
            ranks.say(f"Note: {' and '.join(unused)} will have no effect on this kind of run.")
        splits = load_splits(settings, arguments.data, ranks)
        ranks.say(
            f"{settings.objective} training on {len(splits.train.labels):,} {settings.dataset} "
            f"images: {settings.epochs} epochs at {settings.passes:g} passes an example, "
            f"on {ranks.size} × {ranks.device.type}"
        )
        model = train(
            settings,
            splits,
            arguments.out,
            ranks,
            init=arguments.init,
            save_every=arguments.save_every,
            graphs=arguments.graphs,
        )
        ranks.say(f"The trained model is {model}")
    return 0
