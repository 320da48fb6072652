"""Errors, warnings, and the checks on plain values that many arguments share."""

import importlib.util
import inspect
import math
import numbers
import warnings


class UsageError(ValueError):
    """Something that the user can fix. The command prints it without a traceback."""


class QNormWarning(UserWarning):
    """A result may not mean what was intended. The message says why, and what to change."""


def warn(message: str) -> None:
    """Warns at the first line outside this package."""
    frame, level = inspect.currentframe(), 1
    while frame and frame.f_globals.get("__name__", "").partition(".")[0] == __package__:
        frame, level = frame.f_back, level + 1
    warnings.warn(message, QNormWarning, stacklevel=level)


def require_whole(name: str, value: object, least: int) -> None:
    if isinstance(value, bool) or not isinstance(value, numbers.Integral) or int(value) < least:
        raise UsageError(f"{name} must be a whole number of at least {least}, got {value!r}")


def require_positive(name: str, value: object) -> None:
    if not isinstance(value, numbers.Real) or not 0 < float(value) < math.inf:
        raise UsageError(f"{name} must be a positive, finite number, got {value!r}")


def require_choice(name: str, value: object, choices: tuple[str, ...]) -> None:
    if value not in choices:
        raise UsageError(f"{name} must be one of {', '.join(map(repr, choices))}, got {value!r}")


def require_extra(extra: str, *modules: str) -> None:
    if missing := [name for name in modules if importlib.util.find_spec(name) is None]:
        packages = [{"PIL": "pillow", "bs4": "beautifulsoup4"}.get(name, name) for name in missing]
        raise UsageError(
            f"this needs {' and '.join(packages)}: run `pip install {' '.join(packages)}`, "
            f'or `pip install ".[{extra}]"` in the checkout'
        )
