"""What differs between evaluations, for legends, tables and a warning."""

import math
from collections import defaultdict
from collections.abc import Sequence

from ..folders import PROTOCOL
from .evaluation import Evaluation
from .measurements import SETTINGS
from .table import perturbation_of, size_of

# Runs that differ in these do not measure the same thing.
COMPARABLE = {
    "data_checksum": "examples",
    "examples": "examples",
    "tolerance": "tolerances",
    "precision": "precisions",
    "loss": "losses",
    "threshold": "thresholds",
    "bounds": "bounds",
    "protocol": "protocols",
}
NAMED = ("examples", "loss", "threshold", "bounds", "precision", "seed", "tolerance")  # in a legend
# Settings that count only between runs that used them. The others have columns of their own.
WHERE_USED = [name for name in SETTINGS if name not in ("q", "rho", "alpha", *COMPARABLE)]
OLD_PROTOCOL = "An earlier release measured some of them, by other methods: evaluate those again."
LOSS_ROUNDING = 0.02  # how far one loss's value can move, as in bfloat16


def noise_of(run: Evaluation) -> str:
    """The perturbation, apart from its size."""
    text, size = perturbation_of(run.settings), size_of(run.settings)
    if size is None:
        return text
    argument = f"{size.name}={size.value!r}"
    for mention in (f", {size}", f"{argument}, ", f"({argument})"):
        text = text.replace(mention, "")
    return text


def _aspects(run: Evaluation) -> dict[str, str | None]:
    """All that a legend may say of it. None sets it apart from no other run."""
    found: dict[str, str | None] = {"noise": noise_of(run), "data": run.data}
    found["labels"] = "" if run.labels else "unlabelled"
    for name in (*NAMED, *WHERE_USED):
        value, unused = run.settings.get(name), None if name in WHERE_USED else ""
        found[name] = unused if value is None else f"{name.replace('_', ' ')} {value}"
    protocol = run.settings.get("protocol") or 1
    return found | {"protocol": f"old protocol {protocol}" if protocol < PROTOCOL else ""}


def _differing(runs: Sequence[Evaluation]) -> dict[str, list[str | None]]:
    """Each run's words for each aspect in which they differ."""
    aspects = list(map(_aspects, runs))
    words = {key: [each[key] for each in aspects] for key in aspects[0]}
    return {key: each for key, each in words.items() if len(set(each) - {None}) > 1}


def contexts(runs: Sequence[Evaluation]) -> list[str]:
    """For each run, what sets it apart beside its model and its size. It may be empty."""
    differing = _differing(runs).values()
    return [", ".join(filter(None, (each[n] for each in differing))) for n in range(len(runs))]


def series(runs: Sequence[Evaluation]) -> list[str]:
    """Names that are the same for the runs that differ in size alone."""
    pairs = zip(runs, contexts(runs), strict=True)
    return [f"{run.name}, {context}" if context else run.name for run, context in pairs]


def titles(runs: Sequence[Evaluation]) -> list[str]:
    sizes = [size_of(run.settings) for run in runs]
    pairs = zip(series(runs), sizes, strict=True)
    return [f"{name}, {size}" if size and len(set(sizes)) > 1 else name for name, size in pairs]


def unlike(runs: Sequence[Evaluation]) -> list[str]:
    """A warning, unless every model was measured in the same ways."""
    found = [
        words
        for name, words in COMPARABLE.items()
        if any(run.settings.get(name) != runs[0].settings.get(name) for run in runs)
    ]
    found += [f"{key.replace('_', ' ')}s" for key in _differing(runs) if key.endswith("budget")]
    noises, sizes = map(noise_of, runs), (size_of(run.settings) for run in runs)
    for words, aspects in (("perturbations", noises), ("values of eps", map(str, sizes))):
        by_model = defaultdict(set)
        for run, aspect in zip(runs, aspects, strict=True):
            by_model[run.name].add(aspect)
        if len(set(map(frozenset, by_model.values()))) > 1:
            found.append(words)
    values = [value for run in runs if (value := run.settings.get("loss_value")) is not None]
    is_same_loss = not values or math.isclose(min(values), max(values), rel_tol=LOSS_ROUNDING)
    if not is_same_loss and "examples" not in found:  # other targets give other values too
        found.append("losses")
    if len({run.labels is None for run in runs}) > 1:
        found.append("labels (true, or predicted)")
    advice = f" {OLD_PROTOCOL}" * ("protocols" in found)
    sentence = f"These runs have different {' and '.join(dict.fromkeys(found))}.{advice}"
    return [sentence] if found else []
