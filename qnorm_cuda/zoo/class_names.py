"""Matching labels, as people write them, with a model's classes."""

import difflib
import re
import unicodedata
from collections import defaultdict
from collections.abc import Collection, Sequence
from pathlib import Path

from ..messages import UsageError, require_extra
from .class_order import fits_another_order
from .datasets import CLASSES
from .examples import OTHER_TASKS, Label, LabelCell, printable, quote, some
from .label_table import read_text

NUMBER = re.compile(r"-?\d{1,18}(\.0*)?|\d(\.\d*)?[eE]\+\d\d")  # 3 may be saved as 3.0 or 3E+00
SYNSET = re.compile(r"n\d{8}(?!\d)", re.IGNORECASE)
THOUSANDS = re.compile(r"[1-9]\d{0,2}\.000")  # 1.000 is 1 in English and 1000 in German
MISSING = re.compile(r"#.*[!?]|#?n/a|<na>|nan|null|[-?]+", re.IGNORECASE)
LEAST_AGREEING = 900  # names that make a list ImageNet's; lists differ in spelling
ADVICE = "name the model's classes in order with --classes, or give --labels none"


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
    """What all the spellings of a name share. A synset stands for any words after it."""
    if NUMBER.fullmatch(name):
        return str(float(name))
    name = synset[0] if (synset := SYNSET.match(name)) else name
    return re.sub(r"[\s_-]+", " ", unicodedata.normalize("NFC", name).casefold()).strip()


def _words(name: str) -> str:
    """The name without its synset, unless that is all there is."""
    return (name[9:].lstrip(" \t_-") if SYNSET.match(name) else name) or name


class Classes:
    """A model's `count` classes. A name may list synonyms between commas, after a synset."""

    def __init__(self, count: int, names: Sequence[str] | None, first: int = 0) -> None:
        """Labels that are indices count from `first`."""
        if names and len(names) != count:
            raise UsageError(
                f"the model has {count} classes, but there are {len(names)} class names: {ADVICE}"
            )
        self.count, self.first, self.notes = count, first, list[str]()
        self._rename(names or ())
        self.mapping: list[tuple[Label, int]] = []  # of the labels that were known in advance
        self.by_index: Label | None = None  # a label that was read as an index, if any was
        self._by_name: Label | None = None  # and a number that names another class than that
        self._assumed = ""  # how the classes were ordered, if nothing told
        self._found: dict[Label, int] = {}

    def name(self, index: int) -> str:
        return printable(_words(self.names[index])) if self.names else str(index)

    def learn(self, labels: Collection[Label], meanings: Sequence[str] = ()) -> None:
        """Checks all the labels before any work is done, and names the classes if they can.

        `meanings` are the names behind a data set's indices, whose order need not be the model's.
        """
        texts = sorted(label for label in labels if isinstance(label, str))
        if any("." not in text for text in filter(NUMBER.fullmatch, texts)):
            for text in filter(THOUSANDS.fullmatch, set(texts) - set(self.names)):
                raise UsageError(f"the label {quote(text)} could be in thousands: drop its point")
        if self.count in (1000, 1001) and any(map(SYNSET.match, (*texts, *meanings))):
            self._add_synsets()
        if meanings:
            self._follow(meanings)
        if not self.names and not all(map(NUMBER.fullmatch, texts)):
            self._name_after(texts)
        if self._assumed:
            self.notes.append(f"The model's classes were taken to be in {self._assumed}.")
        for label in sorted(labels, key=str):
            self.index(label)
        self.mapping = sorted(self._found.items(), key=str)

    def index(self, label: Label) -> int:
        if label not in self._found:
            self._found[label] = self._match(label)
        return self._found[label]

    def require_likely_order(self, labels: Sequence[int], predicted: Sequence[int]) -> None:
        """Refuses an order that was only assumed, if the predictions fit another."""
        if self._assumed and fits_another_order(labels, predicted):
            right = sum(map(int.__eq__, labels, predicted))
            raise UsageError(
                f"the model's classes were taken to be in {self._assumed}, but its predictions "
                f"fit another order: {right} of {len(labels)} are right in this one. To settle "
                f"it, {ADVICE}"
            )

    def _follow(self, meanings: Sequence[str]) -> None:
        """Matches a data set's indices by their names, if the model has them all."""
        found, is_whole = list(map(self._candidates, meanings)), len(meanings) == self.count
        if all(found):
            self._found |= dict(enumerate(map(self._match, meanings)))
            return
        is_standard = meanings in CLASSES.values()  # a folder's indices shift if it lacks a class
        agree = all(each in ([], [index]) for index, each in enumerate(found))
        if not (agree and (is_whole or (is_standard and not self.names))):
            raise UsageError(
                f"the data's {len(meanings)} classes ({some(meanings)}) cannot be matched with the "
                f"model's {self.count}: {ADVICE}"
            )
        self._assumed = "" if is_standard else f"the data set's order ({some(meanings, 10)})"
        if is_whole and not self.names:
            self._rename(meanings)

    def _name_after(self, texts: list[str]) -> None:
        """Names the classes after the labels, in sorted order, as torchvision does."""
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
                f"the model has {self.count} classes without names: {ADVICE}. Also, {OTHER_TASKS}"
            )
        if isinstance(words[0], LabelCell) and names != sorted(names, key=str.casefold):
            raise UsageError(f"the order of {some(names)} depends on their letter case: {ADVICE}")
        self._assumed = f"sorted order ({some(names, 10)})"
        self._rename(names)

    def _add_synsets(self) -> None:
        """Gives the classes their synsets, if they are ImageNet's, maybe after a background."""
        usual = ["background", *imagenet_classes()][-self.count :]
        firsts = ([_key(_words(name)).split(",")[0] for name in ns] for ns in (usual, self.names))
        if not self.names:
            self._assumed = "ImageNet's order"
        elif any(map(SYNSET.match, self.names)) or sum(map(str.__eq__, *firsts)) <= LEAST_AGREEING:
            return
        self._rename(usual)

    def _rename(self, names: Sequence[str]) -> None:
        """A synset, a whole name or a first synonym goes before any other synonym."""
        main, other = defaultdict(set), defaultdict(set)
        for index, name in enumerate(names):
            first, *rest = _words(name).split(",")
            for spelling in (name, _words(name), first):
                main[_key(spelling)].add(index)
            for spelling in rest:
                other[_key(spelling)].add(index)
        self.names = list(map(str, names))  # without their places
        self._by_key = {key: main.get(key) or other[key] for key in (*main, *other)}

    def _candidates(self, label: str) -> list[int]:
        return sorted(self._by_key.get(_key(label), ()))

    def _match(self, label: Label) -> int:
        found = self._candidates(label) if isinstance(label, str) else []
        if len({_key(self.names[index]) for index in found}) == 1:
            # Names that differ only in case or spacing are still two names.
            found = [index for index in found if self.names[index] == label] or found
        if len(found) > 1:
            choices = " or ".join(f"{index} ({printable(self.names[index])})" for index in found)
            raise UsageError(f"the label {quote(label)} could be class {choices}: give its index")
        if NUMBER.fullmatch(str(label)) and float(label).is_integer():
            as_index = [int(float(label)) - self.first]
            if not found:
                found, self.by_index = as_index, label
            elif found != as_index:
                self._by_name = label
        if not found:
            raise self._no_class(label)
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
        key, keys = _key(str(label)), list(self._by_key)
        near = [k for k in keys if key in k.split()] or difflib.get_close_matches(key, keys)
        hint = f" (it has {some(near)})" if near else ""
        return UsageError(
            f"the label {quote(label)} is not one of the model's {self.count} classes"
            f"{hint}: correct it, {ADVICE}. Also, {OTHER_TASKS}"
        )
