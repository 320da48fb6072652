"""Turns a plain torch function into an operator: its twin, its checks and its native kernel."""

import struct
from collections.abc import Callable
from typing import Any, Generic, Literal, ParamSpec

import torch

from . import native
from .signature import Signature

Backend = Literal["native", "torch"]
P = ParamSpec("P")

MOST_LAYOUTS = 1024  # that an operator remembers having checked
LIBRARY = torch.library.Library("qnorm_cuda", "DEF")
OPERATORS: dict[str, "Operator[...]"] = {}
# torch has no public way to ask. Without this one, every launch goes through the dispatcher.
count_dispatch_modes: Callable[[], int] = getattr(torch._C, "_len_torch_dispatch_stack", lambda: 1)


class Operator(Generic[P]):
    """Decorates a twin, and registers the kernel of the same name in torch.ops.qnorm_cuda.

    Operators write into their arguments and return nothing, so that a chain's state keeps its
    addresses from step to step.
    """

    def __init__(self, twin: Callable[P, None]) -> None:
        self.twin, self.name, self.signature = twin, twin.__name__, Signature(twin)
        self.__doc__ = twin.__doc__
        self._checked: dict[bytes, bytes] = {}  # the sizes of each layout, as a kernel takes them
        LIBRARY.define(self.signature.schema())
        LIBRARY.impl(self.name, self._launch, "CompositeExplicitAutograd")
        torch.library.register_fake(f"qnorm_cuda::{self.name}", self._trace, lib=LIBRARY)
        self.native = getattr(torch.ops.qnorm_cuda, self.name).default
        OPERATORS[self.name] = self

    def __call__(self, backend: Backend, /, *args: P.args, **kwargs: P.kwargs) -> None:
        is_flat = not kwargs and len(args) == len(self.signature.names)
        arguments = args if is_flat else self.signature.in_order(args, kwargs)
        if backend == "native":
            # torch's dispatcher costs more than a small kernel, and only a tracer has need of it.
            is_traced = torch.compiler.is_compiling() or count_dispatch_modes()
            (self.native if is_traced else self._launch)(*arguments)
        elif all(self.signature.check(arguments)):
            with torch.no_grad():
                self.twin(**self.signature.grouped(arguments))  # type: ignore[call-arg]

    def _trace(self, *arguments: Any) -> None:
        self.signature.check(arguments)

    def _launch(self, *arguments: Any) -> None:
        """A loop's arguments keep their layout, so only its first step pays for a check."""
        try:
            layout, words = native.describe(arguments)
        except RuntimeError:  # a tensor has no memory, and the check may be able to name it
            self.signature.check(arguments)
            raise
        if (sizes := self._checked.get(layout)) is None:
            if not all(found := self.signature.check(arguments)):
                return
            self.signature.check_words(arguments)
            if len(self._checked) >= MOST_LAYOUTS:
                self._checked.clear()
            sizes = self._checked[layout] = struct.pack(f"{len(found)}q", *found)
        native.launch(self.name, arguments[0].device, arguments[0].dtype, sizes + words)
        torch.autograd.graph.increment_version([arguments[i] for i in self.signature.written])
