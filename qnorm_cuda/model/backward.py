"""The backward through a user's model, to its input alone."""

from collections.abc import Iterator

import torch
from torch import Tensor
from torch.autograd.graph import Node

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


def input_gradient(starts: dict[Tensor, Tensor], leaf: Tensor) -> Tensor:
    """Each row's gradient, from those at `starts`. It skips the weights, and touches no `.grad`."""
    results = [result for result in starts if result.requires_grad]
    if not results:
        raise NoGradient
    if leaf.shape[0] == 1 and leaf.is_cpu:
        guard_batch_norms(results)
    upstream = [starts[result] for result in results]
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


def nodes_behind(results: list[Tensor]) -> Iterator[Node]:
    waiting, seen = [result.grad_fn for result in results], set()
    while waiting:
        if (node := waiting.pop()) is not None and node not in seen:
            seen.add(node)
            waiting += [earlier for earlier, _ in node.next_functions]
            yield node


def roundings_behind(results: list[Tensor]) -> list[Node]:
    return [node for node in nodes_behind(results) if node.name().startswith(ROUNDINGS)]


def pass_through_roundings(results: list[Tensor]) -> None:
    """Gives each rounding the identity's gradient (Athalye, Carlini and Wagner, 2018).

    The values stay as they are, and a gradient only guides a search, so no estimate is biased.
    """
    for node in roundings_behind(results):
        node.register_hook(lambda zeros, upstream: upstream)


def guard_batch_norms(results: list[Tensor]) -> None:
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
