"""The forward that carries the weights' gradient: in the caller's mode, through their wrappers."""

import contextlib
from collections.abc import Iterator
from typing import Any

import torch
from torch import Tensor, nn
from torch.nn.parallel import DistributedDataParallel
from torch.utils.checkpoint import checkpoint

from .model import Forward, Model, distributed_wrapper
from .outputs import as_returned
from .task import Task


def training_pass(
    model: Model, task: Task, inputs: Tensor, extra: dict[str, Tensor], chunk: int | None
) -> tuple[Tensor, Tensor | None]:
    """The differentiable (B, K) log-losses of (B, K, ...) inputs, `chunk` inputs at a time.

    Also their logits, for logging: the outputs themselves, if they are one tensor of another kind.
    """
    examples, draws = inputs.shape[:2]
    # Draw by draw, so that the batch statistics of a chunk come from many examples.
    rows = inputs.transpose(0, 1).flatten(0, 1)
    owners = torch.arange(examples, device=rows.device).repeat(draws)

    def score(call: Forward, rows: Tensor, owners: Tensor) -> tuple[Tensor, Any]:
        model.require_in_order(len(rows), examples)
        beside = {name: values.to(rows.device)[owners] for name, values in extra.items()}
        try:
            outputs = model.read(
                call, rows.to(model.input_dtype, copy=True), beside, is_search=False
            )
        except Exception as error:
            model.explain(error, len(rows))
            raise
        logits = task.logits(outputs, len(rows))
        shown = as_returned(outputs) if logits is None else logits
        has_rows = isinstance(shown, Tensor) and shown.shape[:1] == rows.shape[:1]
        return task.log_loss(outputs, logits, task.y[owners]), shown.detach() if has_rows else None

    chunks = -(-len(rows) // chunk) if chunk else 1
    *earlier, last = zip(rows.tensor_split(chunks), owners.tensor_split(chunks), strict=True)
    # Earlier chunks run again during the backward, where DDP must not see a forward.
    scores = [
        checkpoint(
            score,
            model.call,
            *part,
            use_reentrant=False,
            context_fn=lambda: (contextlib.nullcontext(), buffers_kept(model.parts())),
        )
        for part in earlier
    ]
    if (wrapper := distributed_wrapper(model.as_given)) is None:
        scores.append(score(model.as_given, *last))
    else:
        broadcast_quietly(wrapper)
        scores.append(score(model.as_given, *last))
        postpone_broadcast(wrapper, scores[-1][0])

    def by_example(parts: tuple[Tensor, ...]) -> Tensor:
        return torch.cat(parts).unflatten(0, (draws, examples)).transpose(0, 1)

    log_losses, logits = zip(*scores, strict=True)
    return by_example(log_losses), None if any(z is None for z in logits) else by_example(logits)


@contextlib.contextmanager
def buffers_kept(module: nn.Module) -> Iterator[None]:
    """Lends the module copies of its buffers, so that no input counts twice in running means."""
    owned = [
        (owner, name, buffer)
        for owner in module.modules()
        for name, buffer in owner.named_buffers(recurse=False)
    ]
    try:
        for owner, name, buffer in owned:
            setattr(owner, name, buffer.clone())
        yield
    finally:
        for owner, name, buffer in owned:
            setattr(owner, name, buffer)


def broadcast_quietly(wrapper: DistributedDataParallel) -> None:
    """Does DDP's broadcast of the buffers for it, in a way that spares an earlier forward's graph.

    Batch norm saves its running statistics, but they are either unused or equal on every rank.
    No public call does this. Without these, DDP broadcasts as it would in any other loop.
    """
    unnoticed = getattr(torch.autograd, "_unsafe_preserve_version_counter", None)
    if unnoticed and hasattr(wrapper, "_sync_buffers") and wrapper.will_sync_module_buffers():
        with unnoticed(tuple(wrapper.buffers())):
            wrapper._sync_buffers()
        wrapper.require_forward_param_sync = False


def postpone_broadcast(wrapper: DistributedDataParallel, result: Tensor) -> None:
    """DDP overwrites the buffers at each forward, which would spoil this one's backward."""
    if result.requires_grad and wrapper.require_forward_param_sync:
        wrapper.require_forward_param_sync = False
        result.register_hook(lambda _: setattr(wrapper, "require_forward_param_sync", True))
