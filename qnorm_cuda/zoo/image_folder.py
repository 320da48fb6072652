"""A folder of images, labelled by subfolder, by a table, or not at all."""

import os
from collections.abc import Iterator
from pathlib import Path

from ..messages import UsageError, require_extra
from .examples import Choices, Example, Examples, explained, printable, some
from .label_table import read_label_table

# Some of these cannot be read. They count as images so that they are listed as skipped.
SUFFIXES = (
    *(".jpg", ".jpeg", ".jpe", ".jfif", ".png", ".avif", ".bmp", ".gif", ".jp2", ".webp"),
    *(".tif", ".tiff", ".pbm", ".pgm", ".ppm", ".pnm", ".heic", ".heif", ".jxl", ".dng"),
)
SPLITS = ("train", "training", "test", "testing", "val", "valid", "validation", "eval", "dev")
LITTER = ("__macosx", "@eadir", "thumbs.db", "desktop.ini")


class ImageFolder(Examples):
    """The images in a folder, or one image. Labels come from `table`, or else `by_subfolder`."""

    count: int

    def __init__(
        self, path: Path, table: Path | None, by_subfolder: bool, choices: Choices
    ) -> None:
        require_extra("evaluate", "PIL")
        self.description = printable(str(path))
        self._root = path if path.is_dir() else path.parent
        found = sorted(_walk(path, "", set()), key=printable) if path.is_dir() else [path.name]
        self._files = [name for name in found if name.lower().endswith(SUFFIXES)]
        others = sorted(set(found) - set(self._files))
        if not self._files:
            raise UsageError(
                f"found no images in {path}. For MNIST's or CIFAR-10's own files, give the data as "
                f"`mnist` or `cifar10`, with --data {path}"
            )
        self._labels: dict[str, str] = {}
        if table is not None:
            self._labels, self.warnings = read_label_table(table, self._files, choices)
            self.label_source = printable(table.name)
            self._files = [name for name in self._files if name in self._labels]
            others = [name for name in others if (self._root / name).resolve() != table.resolve()]
        elif by_subfolder:
            self._labels, self.label_source = self._subfolders(), "its subfolders"
        if others:
            self.notes = [f"Files that are not images were ignored: {some(others)}."]
        self.count, self.labels = len(self._files), set(self._labels.values())

    def _subfolders(self) -> dict[str, str]:
        labels = {name: name.partition("/")[0] for name in self._files if "/" in name}
        if labels and (loose := [name for name in self._files if name not in labels]):
            raise UsageError(
                f"{self._root} has subfolders, which give the labels, and also images outside "
                f"them: {some(loose)}. Move those into a class's folder, or give --labels with a "
                "CSV file, or --labels none"
            )
        splits = sorted({label for label in labels.values() if label.lower() in SPLITS})
        is_nested = all(name.count("/") > 1 for name in labels)  # else it may be of trains
        if len(splits) > 1 or (splits and is_nested and len(set(labels.values())) == 1):
            raise UsageError(
                f"{self._root} is split into {some(splits)}, which are not classes: give one of "
                f"them as the data, such as {self._root / splits[0]}"
            )
        return labels

    def read(self, index: int) -> Example:
        from .pictures import read_picture

        name = self._files[index]
        return Example(read_picture(self._root / name), self._labels.get(name))

    def name(self, index: int) -> str:
        return printable(self._files[index])

    def _contents(self, index: int) -> Iterator[object]:
        yield index, self.name(index), self._labels.get(self._files[index])
        try:
            yield (self._root / self._files[index]).read_bytes()
        except OSError:
            yield b"unreadable"  # it is listed as skipped when its turn comes


def _walk(folder: Path, prefix: str, above: set[Path]) -> Iterator[str]:
    """The paths of the files under a folder. Links are followed, unless they lead back up."""
    if (here := folder.resolve()) in above:
        return
    with explained(f"could not list {folder}", "make it readable"):
        entries = list(os.scandir(folder))
    for entry in entries:
        if entry.name.startswith(".") or entry.name.lower() in LITTER:
            continue
        if entry.is_dir():
            yield from _walk(folder / entry.name, f"{prefix}{entry.name}/", above | {here})
        elif entry.is_file() or entry.is_symlink():
            yield prefix + entry.name
