"""Finding checkpoints that are kept as the authors keep theirs.

That is <run>/checkpoints/checkpoint_<epoch>.pth, at any depth, where the run's name gives its row.
"""

import re
from pathlib import Path

from ..files import parse
from ..messages import UsageError
from ..workflows.training.settings import Settings
from ..zoo.checkpoints import MNIST_LAYER, Checkpoint

RUN_NAMES = {
    ("standard", "linf"): "standard",
    ("standard", "spatial"): "standard",
    ("mc", "linf"): "random_sampling_p={q:g}",
    ("mc", "spatial"): "rs_p={q:g}",
    ("ps", "linf"): "hmc_p={q:g}",
    ("pgd", "linf"): "adversarial",
}


def run_name(settings: Settings) -> str:
    return RUN_NAMES[settings.objective, settings.perturbation].format(q=settings.q)


def find_checkpoints(root: Path, settings: Settings) -> list[Path]:
    """The last checkpoint of each of a row's runs, in the order of their seeds."""
    if not root.is_dir():
        raise UsageError(f"--checkpoints must be a folder, got {root}")
    # A name may give its epochs, as `standard_10` and `rs_p=10_200_epochs` do.
    pattern = re.compile(rf"{re.escape(run_name(settings))}(?:_\d+(?:_epochs)?)?(?:_seed=(\d+))?")
    by_seed: dict[int, Path] = {}
    for folder in sorted(root.resolve().rglob("checkpoints")):
        files = (re.fullmatch(r"checkpoint_(\d+)\.pth", path.name) for path in folder.glob("*"))
        epochs = {int(file[1]): folder / file[0] for file in files if file}
        named = pattern.fullmatch(folder.parent.name)
        if not (named and epochs and fits(last := epochs[max(epochs)], settings)):
            continue
        if (other := by_seed.setdefault(int(named[1] or 1), last)) != last:
            raise UsageError(
                f"{other.parents[1]} and {last.parents[1]} are both runs of one row and seed: "
                "give --checkpoints a folder that holds only one of them"
            )
    return [path for _, path in sorted(by_seed.items())]


def fits(checkpoint: Path, settings: Settings) -> bool:
    """Runs of one name exist for both data sets, and `standard` for both CIFAR-10 tables."""
    if bool(Checkpoint(checkpoint).weights([MNIST_LAYER])) != (settings.dataset == "mnist"):
        return False
    try:
        config = parse((checkpoint.parents[1] / "config.json").read_bytes())
        augmented = config["data"]["training"]["flip_crop"]
    except (OSError, ValueError, KeyError, TypeError):
        return True  # the table names the file that it used
    return settings.objective != "standard" or augmented == settings.augment
