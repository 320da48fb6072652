"""Every measurement in this folder, and which of them a call asks for."""

import importlib
import pkgutil
from collections.abc import Mapping
from typing import Any

from ....messages import UsageError, require_choice
from ..conditions import Conditions
from ..measurement import Measurement

for module in pkgutil.iter_modules(__path__):
    importlib.import_module(f"{__name__}.{module.name}")

_IN_ORDER: list[Any] = sorted(Measurement.__subclasses__(), key=lambda kind: kind.order)
KINDS = {kind.__name__.lower(): kind for kind in _IN_ORDER}
NAMES = tuple(dict.fromkeys(kind.asked_as for kind in _IN_ORDER))
ALWAYS, USUAL = "clean", ("qnorm", "attack")
SETTINGS = {name: about for kind in _IN_ORDER for name, about in kind.fields().items()}
COLUMNS = {name: form for kind in _IN_ORDER for name, form in kind.columns.items()}
MEANINGS = {flag: text for kind in _IN_ORDER for flag, text in kind.meanings.items()}
PLOTS = {kind.plot.against: kind.plot for kind in _IN_ORDER if kind.plot}


def may_become(name: str, before: Any, now: Any) -> bool:
    return SETTINGS[name]["may_change"] and not (isinstance(now, int) and now < before)


def choose(
    measure: Any, risks: bool, given: Mapping[str, Any], conditions: Conditions
) -> list[Measurement]:
    """What was asked for by name must make sense. The usual ones are left out if they do not."""
    if unknown := given.keys() - SETTINGS.keys():
        raise TypeError(f"evaluate() has no argument {min(unknown)!r}")
    if not isinstance(risks, bool):
        raise UsageError(f"risks must be True or False, got {risks!r}: give values as rho or alpha")
    named = [*measure] if isinstance(measure, list | tuple | set) else [measure] * bool(measure)
    for name in named:
        require_choice("measure", name, NAMES)
    wanted = {ALWAYS, *named, *["risks"] * risks, *(USUAL if measure is None else ())}
    given = {name: value for name, value in given.items() if value is not None}
    chosen, obstacles = [], {}
    for kind in _IN_ORDER:
        each = kind(conditions, **{name: given[name] for name in kind.fields() & given.keys()})
        is_asked = any(SETTINGS[name]["asks"] for name in each.fields() & given.keys())
        if (obstacle := each.obstacle()) and is_asked:
            raise UsageError(obstacle)
        obstacles[each.asked_as] = obstacle
        chosen += [each] * (not obstacle and (is_asked or each.asked_as in wanted))
    for name in set(named) - {each.asked_as for each in chosen}:
        raise UsageError(obstacles[name])
    # The usual settings may stand in any call, so that only `measure` need change between calls.
    used = {name for each in chosen for name in each.fields()}
    for kind in (kind for kind in _IN_ORDER if kind.asked_as not in USUAL):
        for name in (kind.fields() & given.keys()) - used:
            raise UsageError(f"{name} does nothing alone: add {kind.asked_as} to --measure")
    return chosen
