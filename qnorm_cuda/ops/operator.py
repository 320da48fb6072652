"""Turns a plain torch function into an operator: its twin, its checks and its native kernel."""

from collections.abc import Callable
from typing import Any, Generic, Literal, ParamSpec

import torch

from . import native
from .signature import Signature

Backend = Literal["native", "torch"]
P = ParamSpec("P")

LIBRARY = torch.library.Library("qnorm_cuda", "DEF")
OPERATORS: dict[str, "Operator[...]"] = {}


class Operator(Generic[P]):
    """Decorates a twin, and registers the kernel of the same name in torch.ops.qnorm_cuda.

    Operators write into their arguments and return nothing, so that a chain's state keeps its
    addresses from step to step.
    """

    def __init__(self, twin: Callable[P, None]) -> None:
        self.twin, self.name, self.signature = twin, twin.__name__, Signature(twin)
        self.__doc__ = twin.__doc__
        LIBRARY.define(self.signature.schema())
        LIBRARY.impl(self.name, self._launch, "CompositeExplicitAutograd")
        torch.library.register_fake(f"qnorm_cuda::{self.name}", self._trace, lib=LIBRARY)
        self.native = getattr(torch.ops.qnorm_cuda, self.name).default
        OPERATORS[self.name] = self

    def __call__(self, backend: Backend, /, *args: P.args, **kwargs: P.kwargs) -> None:
        """A sampler passes its state by name, as `**state._asdict()`."""
        arguments = self.signature.in_order(args, kwargs) if kwargs else args
        if backend == "native":
            self.native(*arguments)
        elif all(self.signature.check(arguments)):
            with torch.no_grad():
                self.twin(*args, **kwargs)

    def _trace(self, *arguments: Any) -> None:
        self.signature.check(arguments)

    def _launch(self, *arguments: Any) -> None:
        sizes = self.signature.check(arguments, remember=True)
        if not all(sizes):
            return
        pointers = self.signature.pointers(arguments)
        words = [*sizes, *pointers, *arguments[len(pointers) :]]
        native.launch(self.name, arguments[0].device, arguments[0].dtype, words)
        torch.autograd.graph.increment_version([arguments[i] for i in self.signature.written])
