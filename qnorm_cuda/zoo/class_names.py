"""Matching labels, as people write them, with a model's classes."""

import difflib
import functools
import re
import unicodedata
from collections import defaultdict
from collections.abc import Collection, Sequence
from pathlib import Path

from ..messages import UsageError, require_extra
from .datasets import CLASSES
from .examples import NUMBER, OTHER_TASKS, Label, LabelCell, printable, quote, some
from .label_table import read_text

SYNSET = re.compile(r"n\d{8}(?!\d)", re.IGNORECASE)
THOUSANDS = re.compile(r"[1-9]\d{0,2}\.000")  # 1.000 is 1 in English and 1000 in German
MISSING = re.compile(r"#.*[!?]|#?n/a|<na>|nan|null|[-?]+", re.IGNORECASE)
LEAST_AGREEING = 900  # names that make a list ImageNet's; lists differ in spelling


def imagenet_classes(subset: str = "imagenet-1k") -> list[str]:
    """ImageNet's class names in order, each like "n01440764 tench, Tinca tinca"."""
    require_extra("timm", "timm")
    from timm.data import ImageNetInfo

    info = ImageNetInfo(subset)
    return [f"{synset} {info.label_name_to_description(synset)}" for synset in info.label_names()]


def read_class_file(path: Path) -> list[str]:
    if not (names := [line.strip() for line in read_text(path).splitlines() if line.strip()]):
        raise UsageError(f"{path} is empty: write one of the model's classes on each line")
    return names


def _key(name: str) -> str:
    if NUMBER.fullmatch(name):
        return str(float(name))
    return re.sub(r"[\s_-]+", " ", unicodedata.normalize("NFC", name).casefold()).strip()


def _words(name: str) -> str:
    """The name without its synset, unless that is all there is."""
    return (name[9:].lstrip(" \t_-") if SYNSET.match(name) else name) or name


class Classes:
    """A model's `count` classes. A name may list synonyms between commas, after a synset.

    Labels that are indices count from `first`.
    """

    def __init__(self, count: int, names: Sequence[str] | None, first: int = 0) -> None:
        if names and len(names) != count:
            raise UsageError(
                f"the model has {count} classes, but there are {len(names)} class names: give "
                "--classes one name for each, in the order of its outputs"
            )
        self.count, self.first, self.notes = count, first, list[str]()
        self.mapping: list[tuple[Label, int]] = []  # of the labels that were known in advance
        self.names = list(names or ())
        self.by_index: Label | None = None  # a label that was read as an index, if any was
        self._by_name: Label | None = None  # and a number that names another class than that
        self._found: dict[Label, int] = {}

    def name(self, index: int) -> str:
        return printable(_words(self.names[index])) if self.names else str(index)

    def learn(self, labels: Collection[Label], meanings: Sequence[str] = ()) -> None:
        """Checks all the labels before any work is done, and names the classes if they can.

        `meanings` are the names behind a data set's indices, whose order need not be the model's.
        """
        texts = sorted(label for label in labels if isinstance(label, str))
        _check_thousands(sorted(set(texts) - set(self.names)))
        if any(SYNSET.match(text) for text in (*texts, *meanings)):
            self._add_synsets()
        if meanings:
            self._follow(meanings)
        if not self.names and not all(map(NUMBER.fullmatch, texts)):
            self._name_after(texts)
        for label in sorted(labels, key=str):
            self.index(label)
        self.mapping = sorted(self._found.items(), key=str)

    def index(self, label: Label) -> int:
        if label not in self._found:
            self._found[label] = self._match(label)
        return self._found[label]

    def _follow(self, meanings: Sequence[str]) -> None:
        """Matches a data set's indices by their names, if the model has them all."""
        if not self.names and self.count == len(meanings):
            self.names = list(meanings)
        elif all(map(self._candidates, meanings)):
            self._found |= dict(enumerate(map(self._match, meanings)))
            if any(label != index for label, index in self._found.items()):
                self.notes.append("The data's classes were matched with the model's by name.")
        elif not self._keeps_order(meanings):
            raise UsageError(
                f"the data's {len(meanings)} classes ({some(meanings)}) cannot be matched with the "
                f"model's {self.count}: name those in order with --classes, or give --labels none"
            )

    def _keeps_order(self, meanings: Sequence[str]) -> bool:
        """Whether a data set's indices can be the model's, though its names are not all known."""
        if not self.names:
            return meanings in CLASSES.values()  # a folder's indices shift if it lacks a class
        agree = (self._candidates(name) in ([], [index]) for index, name in enumerate(meanings))
        return self.count == len(meanings) and all(agree)

    def _name_after(self, texts: list[str]) -> None:
        """Names the classes after the labels, in sorted order."""
        names = list({_key(text): text for text in texts}.values())
        words = [name for name in names if not NUMBER.fullmatch(name)]
        fits, has_indices = len(names) == self.count, len(words) < len(names)
        # Counted as a class, a stray cell would renumber the others.
        for word in (word for word in words if isinstance(word, LabelCell)):
            if MISSING.fullmatch(word) or (has_indices and (len(words) == 1 or not fits)):
                raise self._no_class(word)
        if not fits:
            raise UsageError(
                f"the data has {len(names)} labels ({some(names)}), such as {quote(words[0])}, and "
                f"the model has {self.count} classes without names. Name them in order with "
                f"--classes, label by index, or give --labels none. Note that {OTHER_TASKS}"
            )
        if isinstance(words[0], LabelCell) and names != sorted(names, key=str.casefold):
            raise UsageError(
                f"the order of the classes ({some(names, 10)}) depends on their letter case: name "
                "them in the model's order with --classes"
            )
        self.names = list(map(str, names))  # without their places
        self.notes.append(
            "The model does not name its classes, so the labels were numbered in sorted order, as "
            f"torchvision's ImageFolder does: {some(names, 10)}."
        )

    def _add_synsets(self) -> None:
        """Gives the classes their synsets, if they are ImageNet's, maybe after a background."""
        if self.count not in (1000, 1001) or any(map(SYNSET.match, self.names)):
            return
        usual = ["background", *imagenet_classes()][-self.count :]
        if not self.names:
            self.notes.append("The model does not name its classes: they were taken as ImageNet's.")
        firsts = ([_key(_words(name)).split(",")[0] for name in ns] for ns in (usual, self.names))
        if not self.names or sum(map(str.__eq__, *firsts)) > LEAST_AGREEING:
            self.names = usual

    @functools.cached_property
    def _tables(self) -> tuple[dict[str, set[int]], dict[str, set[int]]]:
        """The classes by synset, whole name or first synonym; and by their other synonyms."""
        main, other = defaultdict(set), defaultdict(set)
        for index, name in enumerate(self.names):
            first, *rest = map(_key, _words(name).split(","))
            synset = SYNSET.match(name)
            for key in (first, _key(_words(name)), _key(synset[0] if synset else name)):
                main[key].add(index)
            for key in rest:
                other[key].add(index)
        return dict(main), dict(other)

    def _candidates(self, label: str) -> list[int]:
        main, other = self._tables
        synset = SYNSET.match(label)
        key = _key(synset[0] if synset else label)
        return sorted(main.get(key) or other.get(key) or ())

    def _match(self, label: Label) -> int:
        found = self._candidates(label) if isinstance(label, str) else []
        if len(found) > 1 and len({_key(self.names[index]) for index in found}) == 1:
            # Names that differ only in case or spacing are still two names.
            found = [index for index in found if self.names[index] == label] or found
        if len(found) > 1:
            choices = " or ".join(f"{index} ({printable(self.names[index])})" for index in found)
            raise UsageError(
                f"the label {quote(label)} could be class {choices}: label it by index"
            )
        is_number = NUMBER.fullmatch(str(label)) and float(label).is_integer()
        if not found and not is_number:
            raise self._no_class(label)
        if not found:
            found, self.by_index = [int(float(label)) - self.first], label
        elif is_number and found != [int(float(label)) - self.first]:
            self._by_name = label
        if self._by_name is not None and self.by_index is not None:
            raise UsageError(
                f"the label {quote(self._by_name)} is a class's name, but {quote(self.by_index)} "
                "can only be an index: use names for all, or leave --classes out for indices"
            )
        if not 0 <= found[0] < self.count:
            hint = ", so the labels look off by one" * (found[0] == self.count)
            raise UsageError(
                f"a label is {quote(label)}, but the model's classes are 0 to {self.count - 1}"
                f"{hint}: say where they start with --first-label, or name them with --classes"
            )
        return found[0]

    def _no_class(self, label: Label) -> UsageError:
        key, keys = _key(str(label)), [key for table in self._tables for key in table]
        near = [k for k in keys if key in k.split()] or difflib.get_close_matches(key, keys)
        return UsageError(
            f"the label {quote(label)} is not one of the model's {self.count} classes"
            f"{f' (it has {some(near)})' if near else ''}. Use a class's name or index, name the "
            "classes with --classes, or give --labels none to use the model's own predictions. "
            f"Note that {OTHER_TASKS}"
        )


def _check_thousands(texts: list[str]) -> None:
    """Refuses a label like 1.000, unless the other numbers show that the point is a decimal one."""
    numbers = list(filter(NUMBER.fullmatch, texts))
    unclear = next(filter(THOUSANDS.fullmatch, numbers), None)
    if unclear and not all("." in number for number in numbers):
        whole = unclear.partition(".")[0]
        raise UsageError(
            f"the label {quote(unclear)} could be {whole} or {whole}000: write it with no point"
        )
