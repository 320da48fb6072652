"""Errors, warnings, and the checks on plain values that many arguments share."""

import contextlib
import importlib.util
import inspect
import math
import warnings
from collections.abc import Iterator
from contextvars import ContextVar
from numbers import Integral, Real
from typing import Any, NamedTuple

import torch

MOST_STEPS, MOST_PASSES = 10**7, 10**9  # an example; the paper's longest run has 10**4
MOST_SHOWN = 8  # numbers in a message


class UsageError(ValueError):
    """Something that the user can fix. The command prints it without a traceback."""


class QNormWarning(UserWarning):
    """A result may not mean what was intended. The message says why, and what to change."""


class Notice(NamedTuple):
    """A warning as a value. Code tells them apart by `kind`, and never by their text."""

    kind: str
    text: str


_collected: ContextVar[list[Notice] | None] = ContextVar("collected", default=None)


@contextlib.contextmanager
def collected_warnings() -> Iterator[list[Notice]]:
    """Inside it, this package's warnings go into a list, for the caller to give or to drop."""
    notices: list[Notice] = []
    token = _collected.set(notices)
    try:
        yield notices
    finally:
        _collected.reset(token)


@contextlib.contextmanager
def without_warnings(kind: str) -> Iterator[None]:
    """Drops this package's warnings of one kind, and gives the others at the end."""
    with collected_warnings() as notices:
        yield
    for notice in notices:
        if notice.kind != kind:
            warn(notice.text, notice.kind)


def warn(message: str, kind: str = "usage") -> None:
    """Warns at the first line outside this package."""
    if (notices := _collected.get()) is not None:
        notices.append(Notice(kind, message))
        return
    frame, level = inspect.currentframe(), 1
    while frame and frame.f_globals.get("__name__", "").partition(".")[0] == __package__:
        frame, level = frame.f_back, level + 1
    warnings.warn(message, QNormWarning, stacklevel=level)


def require_count(name: str, value: Any, least: int, most: int = MOST_STEPS) -> None:
    """For a count of work, which past `most` would never finish."""
    require_whole(name, value, least)
    if value > most:
        raise UsageError(f"{name} is {value:,}, but the limit is {most:,}: lower it")


def require_whole(name: str, value: object, least: int) -> None:
    if isinstance(value, bool) or not isinstance(value, Integral) or int(value) < least:
        raise UsageError(f"{name} must be a whole number of at least {least}, got {value!r}")


def require_positive(name: str, value: object) -> None:
    if not isinstance(value, Real) or not 0 < float(value) < math.inf:
        raise UsageError(f"{name} must be a positive, finite number, got {value!r}")


def require_choice(name: str, value: object, choices: tuple[str, ...]) -> None:
    if value not in choices:
        raise UsageError(f"{name} must be one of {', '.join(map(repr, choices))}, got {value!r}")


def brief(value: Any) -> str:
    """An argument as a message shows it: many numbers are summed up by their shape and range."""
    with contextlib.suppress(TypeError, ValueError, RuntimeError):
        values = torch.as_tensor(value, dtype=torch.float64, device="cpu").detach()
        if values.numel() > MOST_SHOWN:
            shape = "×".join(map(str, values.shape))
            return f"{shape} values from {values.min():.3g} to {values.max():.3g}"
    return f"({', '.join(map(brief, value))})" if isinstance(value, tuple) else repr(value)


def numbers(value: Any) -> str:
    """Measured values to three digits, or a summary if they are many."""
    values = torch.as_tensor(value, device="cpu").flatten().tolist()
    shown = (str(v) if isinstance(v, bool) else f"{v:.3g}" for v in values)
    return brief(values) if len(values) > MOST_SHOWN else " ".join(shown)


def require_extra(extra: str, *modules: str) -> None:
    if missing := [name for name in modules if importlib.util.find_spec(name) is None]:
        packages = [{"PIL": "pillow"}.get(name, name) for name in missing]
        raise UsageError(
            f"this needs {' and '.join(packages)}: run `pip install {' '.join(packages)}`, "
            f'or `pip install ".[{extra}]"` in the checkout'
        )
