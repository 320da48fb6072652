"""The user's module or function: how to call it, and how to leave it as it was found."""

import contextlib
import functools
import itertools
import math
import re
from collections.abc import Callable, Iterator
from dataclasses import dataclass
from typing import Any, Literal

import torch
from torch import Tensor, nn
from torch.func import functional_call
from torch.nn.parallel import DistributedDataParallel
from torch.nn.parameter import is_lazy

from ..messages import UsageError
from .backward import has_roundings, pass_through_roundings
from .batching import Batching, is_out_of_memory
from .loan import borrowed
from .outputs import Squashed
from .shortcuts import Graphs, Precision, check_bf16, compiling, is_compiled, uncompiled
from .state import Shared, observed
from .trees import map_tensors, tensors_in
from .watch import Watch, meeting_modules

Forward = Callable[..., Any]
# As the user would call it; by any shortcut that keeps the result; or at a lower precision too.
Route = Literal["plain", "exact", "rough"]

# How a torch.export module objects to a batch size, in new versions of torch and in old ones.
FIXED_BATCH = re.compile(r"(Guard failed|Expected input at).*(size\(\)|shape)\[0\]")


@dataclass(frozen=True)
class InOwnMode:
    """A module that is to be sampled in the mode that it is in, batch statistics and all."""

    network: Forward

    def __call__(self, inputs: Tensor) -> Any:
        return self.network(inputs)


@dataclass
class Traits:
    """How a model has to be called, as its first forward and the probe found."""

    squashes: bool = False  # it ends in a softmax or sigmoid, so the logits are taken from before
    passes_roundings: bool = False  # its roundings get a straight-through gradient
    # Signs in that forward, which the probe follows up.
    squashed: tuple[int, ...] = ()  # the numbers a row of its last softmax or sigmoid, and `exp`
    leaves_torch: bool = False
    cuts_gradient: bool = False
    rounds: bool = False


class Model(Shared):
    """A module or function, with the device, dtype and batches that its inputs need.

    Attributes:
        dtype: Of the samplers' own arithmetic, which is float32 or wider.
        examples: How many the whole call has.
        is_rough: Whether searches run in bfloat16.
        is_tied: Whether it was found to hold data of its own for each row of x, in their order.
        has_traits: Whether its `traits` are known. If not, its first forward is watched.
        hidden: The modules that ran in it though they are no part of `module`, as in a closure.
    """

    def __init__(
        self,
        model: Forward,
        x: Tensor,
        batch_size: int | None = None,
        graphs: Graphs | None = None,
        compile: bool = False,
        precision: Precision = "full",
        has_functions: bool = False,
    ) -> None:
        """`has_functions` says that steps run a loss or a transform of the user's too."""
        if not callable(model):
            raise TypeError(f"model must be a module or a function, got {type(model).__name__}")
        self.as_given, self.call = model, without_collectives(model)
        owner = owner_of(self.call)
        self.module = owner if isinstance(owner, nn.Module) else nn.Module()
        state = dict(itertools.chain(self.module.named_parameters(), self.module.named_buffers()))
        weight = next((tensor for tensor in state.values() if tensor.is_floating_point()), x)
        self.device, self.input_dtype = weight.device, weight.dtype
        self.dtype = torch.promote_types(weight.dtype, torch.float32)
        # Autograd cannot save weights that were made under inference_mode.
        frozen = {name: t for name, t in state.items() if not is_lazy(t) and t.is_inference()}
        if frozen and self.call is (module := self.module):
            with torch.inference_mode(False):
                copies = {name: tensor.detach().clone() for name, tensor in frozen.items()}
            self.call = lambda x, /, **extra: functional_call(module, copies, x, extra)

        self.batching = Batching(batch_size, math.prod(x.shape[1:]), self.device)
        self.is_rough = precision == "bf16"
        if self.is_rough:
            check_bf16(self.input_dtype, self.device)
        self.graphs = None
        if graphs and (graphs.asked or self.device.type == "cuda"):
            from .graphs import Replays

            is_plain = model is self.module and not has_functions
            replays = Replays(graphs, self.module, self.device, is_plain, compile)
            self.graphs = replays if replays.are_wanted else None
        self.examples, self.is_tied, self.may_mix_rows = len(x), False, isinstance(model, InOwnMode)
        self._compiled = torch.compile(self.call) if compile else None
        self.traits, self.has_traits = Traits(), False
        self.hidden: list[nn.Module] = []
        self._loans = contextlib.ExitStack()

    def __call__(self, inputs: Tensor, extra: dict[str, Tensor], route: Route = "plain") -> Any:
        """The model gets a copy of the inputs, since it may write to them or keep them."""
        inputs = inputs.to(self.input_dtype, copy=True)
        call = self.call if route == "plain" or self._compiled is None else self._compiled
        read = self.read if self.has_traits else self._first_read
        try:
            if route != "rough":
                return read(call, inputs, extra)
            with torch.autocast(self.device.type, torch.bfloat16):
                outputs = read(call, inputs, extra)
        except Exception as error:
            if route == "rough":
                error.add_note("The model was running under autocast, for precision='bf16'.")
            self.explain(error, len(inputs))
            raise
        # In bfloat16 a small loss would round to 0, with no gradient.
        return map_tensors(_widened, outputs)

    def read(
        self, call: Forward, inputs: Tensor, extra: dict[str, Tensor], is_search: bool = True
    ) -> Any:
        """Calls any form of the model as its `traits` ask. No value is read on the host."""
        traits = self.traits
        passes_roundings = traits.passes_roundings and is_search  # weights get the true gradient
        if not (traits.squashes or passes_roundings):
            return observed(call, inputs, **extra)
        watch = Watch()
        with uncompiled(), watch if traits.squashes else contextlib.nullcontext():
            outputs = observed(call, inputs, **extra)
        if passes_roundings:
            pass_through_roundings(tensors_in(outputs))
        return watch.with_logits(outputs, len(inputs))

    def _first_read(self, call: Forward, inputs: Tensor, extra: dict[str, Tensor]) -> Any:
        known = {id(part) for part in self.module.modules()}

        def borrow(module: nn.Module) -> None:
            if id(module) not in known:
                known.update(map(id, module.modules()))
                self._loans.enter_context(borrowed(module))
                self.hidden.append(module)

        # `InOwnMode` keeps its mode, and torch warns when a compiled module meets a global hook.
        is_left_alone = self.may_mix_rows or is_compiled(self.module)
        meeting = contextlib.nullcontext() if is_left_alone else meeting_modules(borrow)
        with uncompiled(), meeting, Watch() as watch:
            outputs = call(inputs, **extra)
        self.traits = Traits(
            squashed=(watch.squashed // len(inputs), watch.raised // len(inputs)),
            leaves_torch=watch.leaves_torch,
            cuts_gradient=watch.cuts_gradient,
            rounds=has_roundings(tensors_in(outputs), watch.cuts_gradient),
        )
        outputs = watch.with_logits(outputs, len(inputs))
        self.traits.squashes, self.has_traits = isinstance(outputs, Squashed), True
        return outputs

    def parts(self) -> nn.Module:
        """Every module that it is known to run."""
        return nn.ModuleList([self.module, *self.hidden])

    def explain(self, error: Exception, rows: int) -> None:
        """Notes the usual causes on an error from a call with more or fewer rows than x has."""
        if FIXED_BATCH.search(str(error)):
            error.add_note(
                f"The model got {rows} rows, since the estimators stack draws and split batches. "
                "Export it with a dynamic batch, as in dynamic_shapes=({0: Dim('batch')},)."
            )
        elif "more than 1 value per channel" in str(error):
            error.add_note(
                "A BatchNorm is using batch statistics, so each row's output depends on the "
                "others: give it running statistics, and use eval mode."
            )
        elif rows != self.examples and not is_out_of_memory(error):
            error.add_note(
                f"The model got {rows} rows where x has {self.examples}, since the estimators "
                "stack draws and split batches. If it holds data for each example, such as a mask, "
                "pass that as extra=. If it keeps state between calls, reset that at the start of "
                "its forward. If it was traced or exported, give it a dynamic batch."
            )

    def require_in_order(self, rows: int, examples: int) -> None:
        """Raises if a tied model is to get anything but one row for each of x's examples."""
        if self.is_tied and not rows == examples == self.examples:
            raise UsageError(
                "the model or the loss depends on each row's place in the batch, as a closure over "
                "data for each example does, but this call stacks draws or splits the batch. Pass "
                "that data as extra={'name': tensor}, which the model gets as name=, or to the "
                "loss as part of y"
            )

    @contextlib.contextmanager
    def sampling(self) -> Iterator[None]:
        """Eval mode and a known autograd state. All that it changes is put back afterwards."""
        with contextlib.ExitStack() as stack:
            stack.enter_context(borrowed(self.module))
            stack.enter_context(self._loans)
            # Weights that autocast cached here would reach a later training step with no graph.
            stack.callback(torch.set_autocast_cache_enabled, torch.is_autocast_cache_enabled())
            torch.set_autocast_cache_enabled(False)
            stack.enter_context(torch.inference_mode(False))
            stack.enter_context(torch.no_grad())
            if self._compiled is not None:
                stack.enter_context(compiling(self.module))
            if self.graphs:
                stack.enter_context(self.graphs.serving())
            yield


def owner_of(model: object) -> object:
    """What holds the weights of a bound method or a `functools.partial`; else the model itself."""
    while isinstance(model, functools.partial):
        model = model.func
    return getattr(model, "__self__", model)


def distributed_wrapper(model: Forward) -> DistributedDataParallel | None:
    """The model if it is a DDP wrapper, or the wrapper that it was compiled from."""
    inner = getattr(model, "_orig_mod", model)
    return inner if isinstance(inner, DistributedDataParallel) else None


def without_collectives(model: Forward) -> Forward:
    """The module inside any DDP wrapper, whose forward would wait for the other ranks."""
    wrapper = distributed_wrapper(model)
    return model if wrapper is None else wrapper.module


def _widened(output: Tensor) -> Tensor:
    return output.float() if output.dtype == torch.bfloat16 else output
