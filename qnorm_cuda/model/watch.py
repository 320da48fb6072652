"""Watching a forward, for what its outputs alone cannot tell."""

import contextlib
import threading
from collections.abc import Callable, Iterator
from typing import Any

import torch
from torch import Tensor, nn
from torch.overrides import TorchFunctionMode

from .outputs import Squashed, find_scores, scores_among
from .shortcuts import uncompiled

SQUASHES = {"softmax", "_softmax", "special_softmax", "sigmoid", "special_expit"}
# These change neither the values nor their order.
RESHAPES = {"view", "reshape", "flatten", "squeeze", "unsqueeze", "contiguous", "clone"}
RESHAPES |= {"to", "type_as", "float", "double", "cpu"}
EXITS = {"numpy", "__array__", "__dlpack__", "tolist"}
SCRIPT_ENDING = 3  # operators: a sigmoid, and a reshape or two


class Watch(TorchFunctionMode):
    """Follows a forward's last softmax or sigmoid. It reads no values, so a graph can record it.

    Attributes:
        squashed: How many numbers that step gave, or 0 if there was none.
        raised: The same for the last `exp`, as in a sigmoid written by hand.
        cuts_gradient: Whether any step made numbers with no gradient from some that had one.
        leaves_torch: Whether any step handed its numbers to NumPy or Python.
    """

    def __init__(self) -> None:
        super().__init__()
        self.squashed, self.raised, self.cuts_gradient, self.leaves_torch = 0, 0, False, False
        self._logits: Tensor | None = None
        self._results: dict[int, Tensor] = {}  # that step's, in each of its shapes

    def __torch_function__(self, func: Any, types: Any, args: Any = (), kwargs: Any = None) -> Any:
        result = func(*args, **(kwargs := kwargs or {}))
        given = args[0] if args else kwargs.get("input")
        if not isinstance(given, Tensor):
            return result
        name = getattr(func, "__name__", "").partition(".")[0]  # an exported one has a suffix
        self.leaves_torch |= name in EXITS
        self.raised = given.numel() if name == "exp" else self.raised
        if name.removesuffix("_") in SQUASHES:
            axis = args[1] if len(args) > 1 else kwargs.get("dim")
            is_usable = result is not given and (axis is None or spans_a_row(given, axis))
            self.squashed, self._logits = result.numel(), given
            self._results = {id(result): result} if is_usable else {}
        elif id(given) in self._results and name in RESHAPES:
            self._results[id(result)] = result
        elif id(given) in self._results and (result is given or name == "__setitem__"):
            self._results = {}  # it was written to
        if isinstance(result, Tensor) and result.dtype != torch.bool and not result.requires_grad:
            self.cuts_gradient |= given.requires_grad and not isinstance(given, nn.Parameter)
        return result

    def with_logits(self, outputs: Any, rows: int) -> Any:
        """The outputs, with their logits beside them if the scores came straight from that step."""
        with contextlib.suppress(ValueError):  # the model need not be a classifier
            if self._logits is not None and id(scores := scores_among(outputs)) in self._results:
                return Squashed(find_scores(self._logits.reshape(scores.shape), rows), outputs)
        return outputs


class WithLogits(nn.Module):
    """A network that ends in a softmax or sigmoid, and gives its logits too."""

    def __init__(self, network: nn.Module) -> None:
        super().__init__()
        self.network = network

    def forward(self, inputs: Tensor) -> Any:
        with uncompiled(), Watch() as watch:
            outputs = self.network(inputs)
        return watch.with_logits(outputs, len(inputs))


def spans_a_row(scores: Tensor, axis: int) -> bool:
    """Whether a softmax along this axis is over all of each row's classes, and nothing else."""
    rows = 1 if scores.dim() == 1 else len(scores)  # a squeeze() drops a batch of one
    is_over_rows = scores.dim() > 1 and axis % scores.dim() == 0
    return not is_over_rows and rows < rows * scores.shape[axis] == scores.numel()


def script_ends_in_sigmoid(module: nn.Module) -> bool:
    """No `Watch` sees into TorchScript."""
    scripts = (part for part in module.modules() if isinstance(part, torch.jit.ScriptModule))
    for graph in (getattr(script, "inlined_graph", None) for script in scripts):
        steps = [n.kind() for n in graph.nodes() if n.kind().startswith("aten")] if graph else []
        if "aten::sigmoid" in steps[-SCRIPT_ENDING:]:
            return True
    return False


@contextlib.contextmanager
def meeting_modules(meet: Callable[[nn.Module], None]) -> Iterator[None]:
    """Calls `meet` on each module that this thread is about to run."""
    thread = threading.get_ident()

    def hook(module: nn.Module, inputs: object) -> None:
        if threading.get_ident() == thread:
            meet(module)

    with nn.modules.module.register_module_forward_pre_hook(hook):
        yield
