"""A pickle names each class's module. These keep that name from depending on our layout."""

import sys
import types

# Where release 0.1.0 kept each class, for as long as its pickles exist.
FORMER_HOMES = {
    "estimators.adaptive": "Adaptive",
    "estimators.estimate": "Estimate",
    "estimators.loss": "QNormLoss",
    "estimators.monte_carlo": "MonteCarlo",
    "estimators.published": "Paper",
    "target.graphs": "Graphs",
    "target.layout": "Verdicts",
}

SETTLED: dict[str, type] = {}  # by name; a saved result can hold no other class


def settle(*classes: type) -> None:
    """New pickles name `qnorm_cuda` alone, and old ones still find these classes."""
    SETTLED.update({kind.__name__: kind for kind in classes})
    for kind in classes:
        kind.__module__ = "qnorm_cuda"
    for path, name in FORMER_HOMES.items():
        module = sys.modules[f"qnorm_cuda.{path}"] = types.ModuleType(f"qnorm_cuda.{path}")
        setattr(module, name, SETTLED.get(name, dict))  # a class that is gone was only a cache
        parent = module.__name__.rpartition(".")[0]
        sys.modules.setdefault(parent, types.ModuleType(parent))
