"""Switching the pretend GPU on, and off for a moment."""

import contextlib
import sys
from unittest import mock

import torch
import torch.utils.checkpoint
from torch.utils._python_dispatch import _disable_current_modes

from . import internals
from .counts import Counts, Tally
from .operators import OperatorRules
from .placement import Placement

NAME, MEMORY = "a pretend GPU", 32 << 30


class PretendGpu(contextlib.ExitStack):
    """While this is entered, "cuda" is the pretend GPU.

    with pretend.counting() as counts:
        qn.pgd(model, x, y)
    counts.launches.total(), counts.waits.total()
    """

    def __enter__(self):
        self._tally = Tally()
        rules = OperatorRules(self._tally)
        for patch in torch_patches():
            self.enter_context(patch)
        self.recorder = self.enter_context(internals.served_by_the_cpu())
        self.enter_context(rules)
        self.enter_context(Placement(rules))
        return self

    def counting(self, counts=None):
        """Counts all that happens inside. A replayed graph counts as its operators."""
        return self._tally.counting(counts)

    @contextlib.contextmanager
    def counting_steps(self):
        """Counts only what happens in the samplers' repeated steps. Not for graphs=True."""
        counts = Counts()
        with internals.around_each_step(lambda: self._tally.counting(counts)):
            yield counts


@contextlib.contextmanager
def plain_cpu():
    """For the results to compare with: none of the pretence applies inside, nor its cost."""
    with torch._C.DisableTorchFunction(), _disable_current_modes():
        yield


def torch_patches():
    start_autocast, checkpoint = torch.autocast.__init__, torch.utils.checkpoint

    def autocast_on_cpu(self, device_type, *args, **kwargs):
        start_autocast(self, "cpu", *args, **kwargs)

    return [
        mock.patch.multiple(
            torch.cuda,
            is_available=lambda: not is_called_by_torch(),
            device_count=lambda: int(not is_called_by_torch()),
            device=lambda device: contextlib.nullcontext(),
            mem_get_info=lambda device=None: (MEMORY, MEMORY),
            memory_reserved=lambda device=None: 0,
            memory_allocated=lambda device=None: 0,
            get_device_name=lambda device=None: NAME,
            get_device_capability=lambda device=None: (9, 0),
        ),
        # A checkpoint is recomputed inside the backward, where every tensor says "cpu".
        mock.patch.multiple(
            checkpoint,
            _infer_device_type=lambda *args: "cpu",
            _allowed_determinism_checks_to_fns={"default": torch.Tensor.size},
        ),
        mock.patch.object(torch.autocast, "__init__", autocast_on_cpu),
    ]


def is_called_by_torch():
    """torch must go on believing that there is no GPU, or it would start the driver."""
    return sys._getframe(2).f_globals.get("__name__", "").startswith("torch")
