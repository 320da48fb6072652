"""The backward through a user's model, to its input alone."""

import functools
from collections.abc import Iterator, Sequence
from typing import Any

import torch
from torch import Tensor
from torch.autograd.graph import Node

Start = tuple[Tensor, Tensor]  # of a backward: a result, and the gradient in it

CHANNELS_LAST = {4: torch.channels_last, 5: torch.channels_last_3d}
ROUNDINGS = ("RoundBackward", "FloorBackward", "CeilBackward", "TruncBackward")


class NoGradient(RuntimeError):
    def __str__(self) -> str:
        return (
            "the loss has no gradient with respect to the input: the model or the loss detaches "
            "it, or runs under no_grad. Give that step a straight-through estimator, as in "
            "x + (f(x) - x).detach(). mc and ps_mh need no gradient, nor does QNormLoss with "
            "MonteCarlo"
        )


def input_gradient(starts: list[Start], leaf: Tensor) -> Tensor:
    """Each row's gradient, from those at `starts`. It skips the weights, and touches no `.grad`."""
    if not (starts := [start for start in starts if start[0].requires_grad]):
        raise NoGradient
    results, upstream = zip(*starts, strict=True)
    if leaf.shape[0] == 1 and leaf.is_cpu:
        guard_batch_norms(results)
    try:
        (gradient,) = torch.autograd.grad(results, leaf, upstream, allow_unused=True)
    except RuntimeError as error:
        if "checkpoint" not in str(error).lower():
            raise
        raise RuntimeError(
            "reentrant activation checkpointing cannot give an input gradient alone: "
            "pass use_reentrant=False to torch.utils.checkpoint"
        ) from error
    if gradient is None:
        raise NoGradient
    return gradient


def nodes_behind(results: Sequence[Tensor]) -> Iterator[Node]:
    waiting, seen = [result.grad_fn for result in results], set()
    while waiting:
        if (node := waiting.pop()) is not None and node not in seen:
            seen.add(node)
            waiting += [earlier for earlier, _ in node.next_functions]
            yield node


def has_roundings(results: list[Tensor], is_cut: bool) -> bool:
    """Where the gradient `is_cut`, a user's own straight-through rounding may reach a clamp."""
    names = (*ROUNDINGS, "Clamp") if is_cut else ROUNDINGS
    return any(node.name().startswith(names) for node in nodes_behind(results))


def pass_through_roundings(results: list[Tensor]) -> None:
    """Gives each rounding the identity's gradient (Athalye, Carlini and Wagner, 2018).

    The values stay as they are, and a gradient only guides a search, so no estimate is biased.
    """
    for node in nodes_behind(results):
        if node.name().startswith(ROUNDINGS):
            node.register_hook(lambda zeros, upstream: upstream)
        elif node.name().startswith("Clamp"):
            pass_through_limits(node)


def pass_through_limits(clamp: Node) -> None:
    """Rounding puts many pixels exactly on a limit, where from torch 2.14 a clamp has no slope."""
    values, *limits = (getattr(clamp, f"_saved_{name}", None) for name in ("self", "min", "max"))
    for limit in limits:
        if values is not None and limit is not None:
            clamp.register_hook(functools.partial(_restored, values.detach() == limit))


def _restored(where: Tensor, found: tuple[Any, ...], upstream: tuple[Any, ...]) -> tuple[Any, ...]:
    return found if found[0] is None else (upstream[0].where(where, found[0]), *found[1:])


def guard_batch_norms(results: Sequence[Tensor]) -> None:
    """Works around a wrong gradient from torch's batch and instance norms on a CPU.

    In a batch of one, torch 2.14 can take a channels_last tensor for a contiguous one, since the
    batch's stride is arbitrary. It is right if the incoming gradient is plainly channels_last.
    """
    for node in nodes_behind(results):
        if "BatchNorm" in node.name():
            node.register_prehook(lambda upstream: tuple(map(_in_channels_last, upstream)))


def _in_channels_last(gradient: Tensor | None) -> Tensor | None:
    if gradient is None or gradient.dim() not in CHANNELS_LAST:
        return gradient
    return gradient.to(memory_format=CHANNELS_LAST[gradient.dim()])
