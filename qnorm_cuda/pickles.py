"""A pickle names each class's module. These keep that name from depending on our layout."""

import sys
from importlib.abc import Loader, MetaPathFinder
from importlib.machinery import ModuleSpec
from types import ModuleType

# Packages that are gone, but in which pickles of release 0.1.0 look for their classes.
FORMER_PACKAGES = ("qnorm_cuda.estimators", "qnorm_cuda.target")

SETTLED: dict[str, type] = {}  # by name; a saved result can hold no other class


def settle(*classes: type) -> None:
    """New pickles of these classes name `qnorm_cuda` alone."""
    for kind in classes:
        SETTLED[kind.__name__] = kind
        kind.__module__ = "qnorm_cuda"


class FormerModules(MetaPathFinder, Loader):
    """Makes a module of a former package when a pickle asks for it."""

    def find_spec(self, name: str, path: object, target: object = None) -> ModuleSpec | None:
        is_former = ".".join(name.split(".")[:2]) in FORMER_PACKAGES
        return ModuleSpec(name, self, is_package=True) if is_former else None

    def exec_module(self, module: ModuleType) -> None:
        vars(module).update(SETTLED, Verdicts=dict)  # that class is gone, and was only a cache


sys.meta_path.append(FormerModules())
