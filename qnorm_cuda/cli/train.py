"""Train your own network, or one of the paper's, by any objective. The same command resumes."""

import argparse
import difflib
import shlex
import textwrap
from dataclasses import replace
from pathlib import Path

from ..api import DEFAULT_EPS
from ..messages import UsageError
from ..paper.recipes import RECIPES, revised_in
from ..workflows.evaluation.table import Size
from ..workflows.ranks import join_ranks
from ..workflows.training.data import load_splits
from ..workflows.training.own import open_own, split_folders
from ..workflows.training.run import SAVE_EVERY, settings_it_began_with, train
from ..workflows.training.settings import OF_THE_PAPERS_NETWORKS, Settings
from ..zoo.examples import Choices
from ..zoo.model_names import FORMS
from .common import add_job_arguments, add_reading_arguments, fraction, import_from_here
from .settings import add_setting_flags, flag_of, read_config, setting_flags

OWN_RECIPE = replace(RECIPES["mnist-adaptive"], eps=DEFAULT_EPS)
READING = {
    **dict.fromkeys(("labels", "classes", "size", "loss")),
    "bounds": (0, 1),
    "outputs": "logits",
    **Choices()._asdict(),
}


def add_arguments(parser: argparse.ArgumentParser) -> None:
    parser.formatter_class = argparse.RawDescriptionHelpFormatter
    parser.epilog = textwrap.fill(f"recipes: {', '.join(RECIPES)}", break_on_hyphens=False)
    parser.add_argument("model", help=f"a recipe; or, followed by its data, {FORMS}")
    parser.add_argument(
        "examples", nargs="?", metavar="data", help="a folder, an .npz file, mnist or cifar10"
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
    add_reading_arguments(parser.add_argument_group("reading your model and data").add_argument)
    add_setting_flags(parser)


def run(arguments: argparse.Namespace) -> int:
    config = read_config(arguments.config) if arguments.config else {}
    given = config | setting_flags(arguments)
    earlier = settings_it_began_with(arguments.out, revised_in(arguments.model))
    # Off is off, whether it is spelled as None, 0 or False.
    given |= {name: value for name, value in earlier.items() if not (value or given.get(name))}
    settings = starting_settings(arguments).changed(**earlier | given)
    is_own = arguments.examples is not None
    if arguments.bounds and tuple(arguments.bounds) == (0, 1):
        settings.require_pixel_eps()
    with join_ranks(arguments.device) as ranks:
        if unused := [
            flag_of(name)
            for name in setting_flags(arguments)
            if not settings.uses(name) or (is_own and name in OF_THE_PAPERS_NETWORKS)
        ]:
            ranks.say(f"Note: {' and '.join(unused)} will have no effect on this kind of run.")
        if is_own:
            import_from_here()
            reading = {name: getattr(arguments, name) for name in READING}
            reading["choices"] = Choices(*map(reading.pop, Choices._fields))
            own, splits = open_own(
                arguments.model, arguments.examples, arguments.data, settings, ranks, **reading
            )
        else:
            own, splits = None, load_splits(settings, arguments.data, ranks)
        what = f"examples of {arguments.examples}" if is_own else f"{settings.dataset} images"
        ranks.say(
            f"{settings.objective} training on {len(splits.train.labels):,} {what}: "
            f"{settings.epochs} epochs at {settings.passes:g} passes an example, "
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
            own=own,
        )
        ranks.say(f"The trained model is {model}")
        if is_own:
            ranks.say(f"To measure it: qnorm-cuda {evaluate_command(arguments, settings, model)}")
    return 0


def evaluate_command(arguments: argparse.Namespace, settings: Settings, weights: Path) -> str:
    """It reads the model and the data as this run did, and has the same perturbation."""
    data = [arguments.examples, *split_folders(arguments.examples, arguments.labels)][-1]
    words = ["evaluate", arguments.model, data, "--weights", weights]
    words += ["--eps", Size("eps", settings.eps).number] if settings.uses("eps") else ["--spatial"]
    for name, usual in (READING | {"data": None}).items():
        if (value := getattr(arguments, name)) == usual:
            continue
        if name == "bounds":
            words += ["--bounds", *value] if value else ["--unbounded"]
        elif value is True:
            words.append(flag_of(name))
        else:
            words += [flag_of(name), "x".join(map(str, value)) if name == "size" else value]
    return shlex.join(map(str, words))


def starting_settings(arguments: argparse.Namespace) -> Settings:
    name, has_data = arguments.model, arguments.examples is not None
    if name not in RECIPES:
        if has_data:
            return OWN_RECIPE
        hint = "".join(f" Did you mean {n}?" for n in difflib.get_close_matches(name, RECIPES, 1))
        raise UsageError(
            f"{name} is not one of the recipes that --help lists. A model of your own needs its "
            f"data too, as in `train package.module:function data.npz`.{hint}"
        )
    given = [flag_of(k) for k, default in READING.items() if getattr(arguments, k) != default]
    if has_data or given:
        raise UsageError(
            f"the recipe {name} has its own network and data: leave out "
            f"{arguments.examples or given[0]}, or name a model in the recipe's place"
        )
    return RECIPES[name]
