"""Results kept on disk one by one, so that a long benchmark resumes."""

from collections.abc import Callable
from pathlib import Path
from typing import Any

import torch


def remembered(folder: Path, name: str, compute: Callable[[], Any]) -> Any:
    path = folder / f"{name}.pt"
    if not path.exists():
        folder.mkdir(parents=True, exist_ok=True)
        torch.save(compute(), path.with_suffix(".part"))
        path.with_suffix(".part").replace(path)
    return torch.load(path, weights_only=True)
