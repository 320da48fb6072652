"""Training settings from flags and config files."""

import argparse
import contextlib
import difflib
import re
import tomllib
from dataclasses import fields
from pathlib import Path
from typing import Any, Literal, get_args, get_origin

from ..files import DEEPEST, TOO_DEEP, parse
from ..messages import UsageError
from ..workflows.folders import ENVELOPE
from ..workflows.training.run import SOURCES
from ..workflows.training.settings import TYPES, Settings
from .common import fraction

ALIASES = {"m": ["--samples"]}  # torchrun takes --m for the start of one of its own flags


def flag_of(name: str) -> str:
    return f"--{name.replace('_', '-')}"


def add_setting_flags(parser: argparse.ArgumentParser, leave_out: tuple[str, ...] = ()) -> None:
    group = parser.add_argument_group("training settings, which override the recipe's")
    for each in fields(Settings):
        if each.name in leave_out:
            continue
        origin, parts = get_origin(each.type), get_args(each.type)
        how: dict[str, Any] = {"type": int, "metavar": "N"}
        if bool in (each.type, *parts):
            how = {"action": argparse.BooleanOptionalAction}
        elif origin is Literal:
            how = {"choices": parts}
        elif float in (each.type, *parts):
            how = {"type": fraction, "metavar": "X"}
        if origin is tuple:
            how["nargs"] = "*"
        flags = [flag_of(each.name), *ALIASES.get(each.name, ())]
        group.add_argument(*flags, dest=f"set_{each.name}", help=each.metadata["meaning"], **how)


def setting_flags(arguments: argparse.Namespace) -> dict[str, Any]:
    given = {name: getattr(arguments, f"set_{name}", None) for name in TYPES}
    return {name: value for name, value in given.items() if value is not None}


def _read_toml(text: str) -> dict[str, Any]:
    # tomllib's time and memory grow as the square of a dotted key's length.
    if any(key.count(".") > DEEPEST for key in re.findall(r"[^=,#\n]+|#.*", text) if key[0] != "#"):
        raise ValueError(TOO_DEEP)
    return tomllib.loads(text)


def read_config(path: Path) -> dict[str, Any]:
    """The settings in a TOML or JSON file, which may be a run's own settings.json."""
    try:
        text = path.read_text(encoding="utf-8-sig")
        document = parse(text) if path.suffix.lower() == ".json" else parse(text, _read_toml)
    except (OSError, ValueError) as error:
        raise UsageError(f"could not read the config file {path}: {error}") from error
    if not isinstance(document, dict):
        raise UsageError(f'{path} must map settings to values, as {{"epochs": 5}} does')
    # A run of version 1 kept no tilts, and so does not name that setting.
    config: dict[str, Any] = {"keep_tilts": None} if "format" in document else {}
    for key, value in document.items():
        if (name := key.replace("-", "_")) in (*ENVELOPE, *SOURCES):
            continue
        if name not in TYPES:
            hint = "".join(
                f" Did you mean {n!r}?" for n in difflib.get_close_matches(name, TYPES, 1)
            )
            raise UsageError(f"{path} has no setting {key!r} to set: --help lists them.{hint}")
        config[name] = value
        if TYPES[name] in (float, float | None) and isinstance(value, str):
            with contextlib.suppress(argparse.ArgumentTypeError):  # Settings names what is wrong
                config[name] = fraction(value)
    return config
