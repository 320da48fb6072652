"""The arguments that all estimators take, and their checks."""

import math
from collections.abc import Mapping, Sequence
from typing import TypedDict

import torch
from torch import Tensor

from ..messages import brief, require_whole
from ..methods.paper import Paper
from ..model.labels import first_true
from ..model.outputs import OutputKind
from ..model.shortcuts import GraphChoice, Graphs, Precision
from ..model.task import LossFunction
from ..ops.backend import BackendChoice
from ..perturbations.inputs import Bounds, PerChannel
from ..perturbations.l2 import L2Ball
from ..perturbations.linf import DEFAULT_EPS, LinfBall
from ..perturbations.region import Perturbation

Powers = float | Sequence[float] | Tensor
Classes = int | Sequence[int] | Tensor | None

LEAST_Q, MOST_Q = 1e-5, 1e36  # float32 rounds loss^q to 1 below the first, and ends near the second


class Options(TypedDict, total=False):
    """The keyword arguments that every estimator takes. docs/reference.md describes them."""

    loss: LossFunction | None
    outputs: OutputKind
    extra: Mapping[str, Tensor] | None
    seed: int | None
    index: Sequence[int] | Tensor | None
    batch_size: int | None
    progress: bool
    backend: BackendChoice
    graphs: GraphChoice
    compile: bool
    precision: Precision


DEFAULTS: Options = {
    "loss": None,
    "outputs": "logits",
    "extra": None,
    "seed": None,
    "index": None,
    "batch_size": None,
    "progress": False,
    "backend": "auto",
    "graphs": "auto",
    "compile": False,
    "precision": "full",
}


def read_options(estimator: str, given: Options) -> Options:
    if unknown := sorted(given.keys() - DEFAULTS.keys()):
        raise TypeError(
            f"{estimator}() has no argument {unknown[0]!r}; beside its own it takes "
            f"{', '.join(DEFAULTS)}"
        )
    if estimator in ("attack", "min_distance") and given.get("loss") is not None:
        raise ValueError(
            f"{estimator} looks for a wrong class, and follows no loss: leave loss= out. For the "
            "largest value of your own loss, use pgd"
        )
    return DEFAULTS | given


def read_q(q: Powers) -> float | tuple[float, ...]:
    try:
        powers = torch.as_tensor(q, dtype=torch.float64, device="cpu")
    except (TypeError, ValueError, RuntimeError):
        raise TypeError(f"q must be a number or a sequence of numbers, got {q!r}") from None
    if powers.dim() > 1 or not powers.numel() or not (powers > 0).all():
        raise ValueError(f"q must be a positive number, or a sequence of them, got {q!r}")
    if not ((powers >= LEAST_Q) & ((powers <= MOST_Q) | powers.isinf())).all():
        raise ValueError(
            f"q must lie between {LEAST_Q:g} and {MOST_Q:g}, or be inf, got {brief(q)}. Z_q is "
            "already the geometric mean at the first, and the worst case at the second"
        )
    return tuple(powers.tolist()) if powers.dim() else powers.item()


def read_examples(x: Tensor, y: Tensor) -> tuple[Tensor, Tensor]:
    x, y = _as_tensor("x", x), _as_tensor("y", y)
    if not x.is_floating_point():
        raise TypeError(f"x must be floating point, got {x.dtype}: for images use x.float() / 255")
    if x.dim() < 2 or 0 in x.shape[1:]:
        raise ValueError(f"x must be a batch of shape (B, ...), got {tuple(x.shape)}")
    if y.dim() == 0 or len(y) != len(x):
        raise ValueError(
            f"x and y must have the same length, got shapes {tuple(x.shape)} and {tuple(y.shape)}"
        )
    if not math.isfinite(x.sum()) and (at := first_true(~x.isfinite())) is not None:
        kind = "NaN" if x[at].isnan().any() else "inf"
        raise ValueError(f"x[{at}] contains {kind}: repair the example or leave it out")
    return x, y


def read_extra(extra: Mapping[str, Tensor] | None, examples: int | None) -> dict[str, Tensor]:
    """The model's side inputs. With no count of `examples`, any number of rows will do."""
    if extra is None:
        return {}
    if not isinstance(extra, Mapping) or not all(isinstance(name, str) for name in extra):
        raise TypeError(
            "extra must map the model's keyword arguments to tensors, as {'mask': mask} does; "
            f"got {type(extra).__name__}"
        )
    read = {
        k: v if isinstance(v, Tensor) else _as_tensor(f"extra[{k!r}]", v) for k, v in extra.items()
    }
    for name, rows in read.items():
        if rows.dim() == 0 or examples not in (None, len(rows)):
            raise ValueError(
                f"extra[{name!r}] must have a row for each of the {examples} examples, got shape "
                f"{tuple(rows.shape)}. Bind what they all share with functools.partial"
            )
    return read


def read_perturbation(perturbation: object) -> Perturbation:
    if not isinstance(perturbation, Perturbation):
        raise TypeError(
            "perturbation must be Gaussian(sigma), L2Ball(eps), LinfBall(eps), Spatial(...) or "
            f"Transform(function, dimensions), got {perturbation!r}. For noise in an ℓ∞ ball, "
            "give eps= to ps_hmc or mc"
        )
    return perturbation


def read_eps(eps: PerChannel | None, perturbation: object) -> PerChannel | None:
    """The ball's radius, or None if there is a perturbation in its place."""
    if perturbation is None:
        return DEFAULT_EPS if eps is None else eps
    if eps is not None:
        raise ValueError(
            f"give eps or perturbation, not both: got {brief(eps)} and {perturbation!r}"
        )
    return None


def read_noise(eps: PerChannel | None, perturbation: object) -> Perturbation:
    """What a call's `eps=` and `perturbation=` stand for. With neither, the default ℓ∞ ball."""
    if isinstance(eps, Perturbation):
        raise TypeError(f"eps is a radius: give {type(eps).__name__}(...) as perturbation=")
    eps = read_eps(eps, perturbation)
    return read_perturbation(perturbation) if eps is None else LinfBall(eps)


def read_space(
    eps: PerChannel | None, perturbation: object, bounds: Bounds
) -> tuple[Perturbation, dict[str, object]]:
    """The noise, and these arguments as a result records them."""
    settings = {"eps": read_eps(eps, perturbation), "perturbation": perturbation, "bounds": bounds}
    return read_noise(eps, perturbation), settings


def require_ball(estimator: str, perturbation: Perturbation) -> None:
    """For the attacks, which move the input itself."""
    perturbation.require_worst_case()
    if not isinstance(perturbation, LinfBall | L2Ball):
        raise TypeError(
            f"{estimator} searches an ℓ∞ or ℓ2 ball. For the worst case of {perturbation!r} use "
            "ps_mh with q=inf, or ps_hmc if it has a gradient"
        )


def require_suited(
    perturbation: Perturbation, q: object, method: object, uses_gradient: bool
) -> None:
    """Refuses the questions and methods that make no sense under this perturbation."""
    if math.inf in (q if isinstance(q, tuple) else [q]):
        perturbation.require_worst_case()
    if uses_gradient and isinstance(method, Paper) and not isinstance(perturbation, LinfBall):
        raise ValueError(
            f"Paper's HMC was published for the ℓ∞ ball alone: for {type(perturbation).__name__} "
            "use Adaptive(budget)"
        )


def read_graphs(graphs: GraphChoice) -> Graphs | None:
    """A caller that makes many calls on one model passes its own, so that they share graphs."""
    if graphs == "auto":
        return Graphs(asked=False)
    if not isinstance(graphs, bool | Graphs):
        raise TypeError(f"graphs must be True or False, or 'auto', got {graphs!r}")
    return Graphs() if graphs is True else graphs or None


def read_seed(seed: int | None) -> int:
    """A signed 64-bit key. With no seed it comes from torch's generator."""
    if seed is None:
        return int(torch.randint(2**63 - 1, (), device="cpu"))
    require_whole("seed", seed, -(2**63))
    return (int(seed) + 2**63) % 2**64 - 2**63


def read_index(index: Sequence[int] | Tensor | None, examples: int) -> Tensor:
    if index is None:
        return torch.arange(examples)
    positions = _whole_numbers("index", index, f"hold {examples} whole numbers", (examples,))
    if (at := first_true((positions < 0) | (positions >= 2**32))) is not None:
        raise ValueError(f"index[{at}] must lie in 0 to 2**32 - 1, got {positions[at].item()}")
    return positions


def read_target(target: Classes, examples: int) -> Tensor | None:
    if target is None:
        return None
    rule = f"be a class, or one for each of the {examples} examples"
    return _whole_numbers("target", target, rule, (), (examples,)).expand(examples).clone()


def _whole_numbers(name: str, value: object, rule: str, *shapes: tuple[int, ...]) -> Tensor:
    given = _as_tensor(name, value)
    if given.shape not in shapes or (given.numel() and given.is_floating_point()):
        raise ValueError(f"{name} must {rule}, got {given.dtype} of shape {tuple(given.shape)}")
    return given.long()


def _as_tensor(name: str, value: object) -> Tensor:
    try:
        return (value if isinstance(value, Tensor) else torch.as_tensor(value)).detach()
    except (TypeError, ValueError, RuntimeError):
        raise TypeError(f"{name} must be a tensor, got {type(value).__name__}") from None
