"""`load`: any stored result, by its path."""

from pathlib import Path
from typing import Any

from ...api import read_archive
from ...files import PathLike
from ...messages import UsageError
from .results import read_results


def load(path: PathLike) -> Any:
    """What a result's `save` wrote, or the result in a folder of `evaluate`.

    No code in the file is run. Tensors are on the CPU, and a function among the settings, such as
    a loss, is only its name.
    """
    path = Path(path).expanduser()
    if not path.exists():
        raise UsageError(f"there is no {path}: name a saved result, or a folder of `evaluate`")
    if path.is_file():
        with path.open("rb") as file:
            if file.read(1) != b"{":
                return read_archive(path)
    return read_results(path)
