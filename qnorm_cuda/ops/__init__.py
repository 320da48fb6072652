"""The operators in torch.ops.qnorm_cuda. Importing this package registers them all."""

import importlib
import pkgutil

from .operator import OPERATORS, Backend

__all__ = ["OPERATORS", "Backend"]

for module in pkgutil.iter_modules(__path__):
    importlib.import_module(f"{__name__}.{module.name}")
