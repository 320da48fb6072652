"""Everything that decides a run's weights. Each field is also a flag and a key of config files."""

import sys
from dataclasses import dataclass, field, fields, replace
from types import UnionType
from typing import Any, Literal, get_args, get_origin

from ...api import FRESH_BUDGET, Paper
from ...messages import UsageError, require_choice, require_count, require_positive, require_whole

# Each limit is far above any published recipe, and refuses at once what would never finish.
MOST = dict.fromkeys(("epochs", "budget", "m", "L", "steps"), 10**6)
MOST |= {"widths": 16_384, "blocks": 1000, "seed": 2**64 - 1}
LEAST = {"budget": 2, "validation": 0, "seed": 0}  # other whole numbers start at 1
MOST_OF_OTHERS = 2**63 - 1  # a limit or a batch size past the data's size costs nothing
MOST_PASSES, MOST_STAGES, MOST_WEIGHTS = 10**7, 64, 2 * 10**9
OF_THE_PAPERS_NETWORKS = ("dataset", "widths", "blocks")
LEAST_EPOCHS_KEPT = 4  # in fewer, tilts are still being fitted when the run ends
# Unless told, a twentieth of the training examples are held out. Too few would choose by luck.
HELD_OUT_OF, LEAST_HELD_OUT, MOST_HELD_OUT = 20, 20, 500


def setting(default: object, meaning: str) -> Any:
    return field(default=default, metadata={"meaning": meaning})


@dataclass(frozen=True, kw_only=True)
class Settings:
    dataset: Literal["mnist", "cifar10"] = setting("mnist", "it also chooses the network")
    widths: tuple[int, ...] = setting((64, 128, 256, 512), "channels of each ResNet stage")
    blocks: int = setting(2, "blocks in each ResNet stage")
    limit: int | None = setting(None, "use only this many training images, and test images")
    augment: bool = setting(False, "random flips and crops")

    objective: Literal["standard", "mc", "ps", "pgd", "adaptive"] = setting("adaptive", "the loss")
    perturbation: Literal["linf", "spatial"] = setting("linf", "an ℓ∞ ball, or Spatial()")
    eps: float = setting(0.3, "the ball's radius, like 0.3 or 8/255")
    q: float = setting(1000.0, "mc, ps, adaptive: the norm")
    warmup: float = setting(0.0, "epochs over which q rises geometrically from 1")
    ramp: float | None = setting(None, "epochs over which eps rises evenly from 0")
    budget: int = setting(FRESH_BUDGET, "adaptive: passes an example")
    keep_tilts: bool | None = setting(None, "adaptive: keep each example's tilt between epochs")
    m: int = setting(10, "mc, ps: samples an example")
    L: int = setting(2, "ps: steps between two samples")
    rho: float | None = setting(None, "ps: scales the step; by default as published for q")
    steps: int = setting(10, "pgd: the attack's passes")
    attack: Literal["projected", "released"] = setting(
        "projected", "pgd: released is the authors' weak attack, only for their tables"
    )
    validation: int | None = setting(0, "training examples held out to choose the best epoch")

    optimiser: Literal["adam", "sgd"] = setting("adam", "sgd has Nesterov momentum")
    lr: float = setting(0.001, "the largest learning rate")
    momentum: float = setting(0.9, "sgd: the momentum")
    weight_decay: float = setting(0.0, "the L2 penalty")
    schedule: Literal["steps", "triangle"] = setting("steps", "of the learning rate")
    drops: tuple[float, ...] = setting((1 / 2, 2 / 3), "steps: when the rate falls tenfold")
    peak: float = setting(0.4, "triangle: when the rate is largest")
    epochs: int = setting(10, "times through the data")
    batch_size: int = setting(128, "examples a step, over all the ranks")
    chunk: int | None = setting(None, "the most inputs in one model call, to bound memory")
    precision: Literal["float32", "bfloat16"] = setting("float32", "bfloat16 uses autocast")
    seed: int = setting(0, "fixes the weights, the order and the noise")

    def __post_init__(self) -> None:
        for name, kind in TYPES.items():
            object.__setattr__(self, name, _read(name, kind, getattr(self, name)))
        require_whole("m", self.m, 2 if self.objective == "ps" else 1)
        require_whole("the number of widths", len(self.widths), 1)
        for name in ("q", "lr", "rho"):
            if (value := getattr(self, name)) is not None:
                require_positive(name, value)
        self._check_size()
        if not all(0 <= share <= 1 for share in self.drops) or not 0 < self.peak < 1:
            raise UsageError(
                f"drops and peak are shares of the run, between 0 and 1, got {self.drops} and "
                f"{self.peak}"
            )
        if self.perturbation == "spatial" and self.objective == "ps" and self.rho is not None:
            raise UsageError("rho belongs to the ℓ∞ ball: leave it out for spatial transforms")
        if self.perturbation == "spatial" and self.has_weak_attack:
            raise UsageError("the released attack is for the ℓ∞ ball: use attack 'projected'")

    def changed(self, **given: Any) -> "Settings":
        """With a user's choices. The settings that depend on those follow them, unless given."""
        new, follow = replace(self, **given), dict[str, Any]()
        if self.ramp:
            follow["ramp"] = self.ramp * new.epochs / self.epochs
        if self.keep_tilts and new.epochs < LEAST_EPOCHS_KEPT:
            follow["keep_tilts"] = None
        if self.keeps_tilts and not replace(self, **follow | given).keeps_tilts:
            follow["budget"] = FRESH_BUDGET
        return replace(self, **follow | given)

    @property
    def keeps_tilts(self) -> bool:
        return bool(self.keep_tilts) and self.uses("keep_tilts")

    @property
    def has_weak_attack(self) -> bool:
        return self.objective == "pgd" and self.attack == "released"

    def held_out(self, examples: int) -> int:
        """How many examples are for validation, if there are so many to train on."""
        if self.validation is not None:
            return self.validation
        count = min(examples, self.limit or examples) // HELD_OUT_OF
        return min(count, MOST_HELD_OUT) if count >= LEAST_HELD_OUT else 0

    def require_pixel_eps(self) -> None:
        """For inputs in [0, 1]. A user's own may have any scale."""
        if self.eps > 1:
            raise UsageError(
                f"eps={self.eps:g}, but pixels lie in [0, 1]. Did you mean {self.eps:g}/255?"
            )

    def _check_size(self) -> None:
        weights = sum(2 * 3 * 3 * width**2 * self.blocks for width in self.widths)
        if self.uses("widths") and (len(self.widths) > MOST_STAGES or weights > MOST_WEIGHTS):
            raise UsageError(
                f"widths and blocks give {len(self.widths):,} stages and about {weights:,} "
                f"weights, but the limits are {MOST_STAGES} and {MOST_WEIGHTS:,}: lower them"
            )
        if self.objective == "ps" and self.m * self.L > MOST_PASSES:
            raise UsageError(
                f"m × L is {self.m * self.L:,}, but the limit is {MOST_PASSES:,}: lower one"
            )

    def uses(self, name: str) -> bool:
        """Whether a setting is part of this kind of run."""
        needs = {
            "widths blocks": self.dataset == "cifar10",
            "eps": self.perturbation == "linf",
            "ramp": self.perturbation == "linf" and self.objective != "standard",
            "q warmup": self.objective in ("mc", "ps", "adaptive"),
            "keep_tilts": self.objective == "adaptive" and self.perturbation == "linf",
            "budget": self.objective == "adaptive",
            "m": self.objective in ("mc", "ps"),
            "L rho": self.objective == "ps",
            "steps attack": self.objective == "pgd",
            "chunk": self.objective != "standard",
            "momentum": self.optimiser == "sgd",
            "drops": self.schedule == "steps",
            "peak": self.schedule == "triangle",
        }
        return all(met for names, met in needs.items() if name in names.split())

    @property
    def passes(self) -> float:
        """What one example costs in one step."""
        if self.objective == "ps":
            return self.path_passes(self.m, self.L) + self.m
        return {"standard": 1, "mc": self.m, "pgd": self.steps + 1}.get(self.objective, self.budget)

    def path_passes(self, samples: int, steps: int) -> float:
        """The passes that the published path costs. Under transforms it takes no gradients."""
        return Paper(samples, steps).evaluations * (1 if self.perturbation == "linf" else 0.5)


TYPES: dict[str, Any] = {each.name: each.type for each in fields(Settings)}


def _read(name: str, kind: Any, value: Any) -> Any:
    """A value as the type that its setting is annotated with. No setting is negative."""
    origin, parts = get_origin(kind), get_args(kind)
    if origin is UnionType:
        return None if value is None else _read(name, parts[0], value)
    if origin is tuple:
        if not isinstance(value, list | tuple):
            raise UsageError(f"{name} must be a list, got {value!r}")
        return tuple(_read(name, parts[0], each) for each in value)
    if origin is Literal:
        require_choice(name, value, parts)
    elif kind is int:
        require_count(name, value, LEAST.get(name, 1), MOST.get(name, MOST_OF_OTHERS))
    elif kind is bool and not isinstance(value, bool):
        raise UsageError(f"{name} must be true or false, got {value!r}")
    elif kind is float and not (type(value) in (int, float) and 0 <= value <= sys.float_info.max):
        raise UsageError(f"{name} must be a finite number of at least 0, got {value!r}")
    return value if origin else kind(value)
