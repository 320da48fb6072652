"""CUDA's rules for each operator: what may be mixed, what waits, and where the result is."""

import torch
from torch.utils._python_dispatch import TorchDispatchMode

from .arithmetic import compute_as_cuda
from .tags import is_on_gpu, storage_of, tag, tensors_in

aten = torch.ops.aten
# Their result, or its size, is needed on the host.
WAITING = {
    *(aten._local_scalar_dense, aten.equal, aten.allclose),
    *(aten.nonzero, aten.masked_select, aten.bincount, aten._unique2, aten.unique_consecutive),
}
INDEXING = {aten.index, aten.index_put, aten.index_put_, aten._index_put_impl_}
COPYING = {aten.copy_, aten._foreach_copy_}
NO_LAUNCH = {
    *(aten.empty, aten.empty_like, aten.empty_strided, aten.new_empty, aten.new_empty_strided),
    *(aten._unsafe_view, aten.set_, aten.lift_fresh, aten._local_scalar_dense),
}


class OperatorRules(TorchDispatchMode):
    def __init__(self, tally):
        super().__init__()
        self.tally = tally
        # Operators see only "cpu". So a tensor made from nothing, as in a backward, goes where the
        # last operator ran, unless the running call named a device.
        self.was_on_gpu, self.named_gpu = False, None

    def __torch_dispatch__(self, operator, types, args=(), kwargs=None):
        kwargs, kind = kwargs or {}, operator.overloadpacket
        given = tensors_in((args, kwargs))
        on_host = [tensor for tensor in given if not is_on_gpu(tensor)]
        on_gpu = self.was_on_gpu = len(on_host) < len(given) if given else self.was_on_gpu
        if on_gpu and on_host and self.named_gpu is None and kind is not aten.set_:
            self._check_mixture(operator, args, kwargs, on_host)
        lands_on_gpu = on_gpu if self.named_gpu is None else self.named_gpu
        if on_gpu or (lands_on_gpu and not given):
            self._count(operator, args)
        result = compute_as_cuda(operator, args, kwargs) if on_gpu else operator(*args, **kwargs)
        known = [storage_of(tensor) for tensor in given]
        for tensor in tensors_in(result):
            if storage_of(tensor) not in known:
                tag(tensor, lands_on_gpu)
        return result

    def _count(self, operator, args):
        kind = operator.overloadpacket
        masks = kind in INDEXING and any(i.dtype == torch.bool for i in tensors_in(args[1]))
        if masks or kind in WAITING or operator is aten.repeat_interleave.Tensor:
            self.tally.wait()
        if not operator.is_view and kind not in NO_LAUNCH:
            self.tally.launch(operator)

    def _check_mixture(self, operator, args, kwargs, on_host):
        """The host may supply a copy's either side, a GPU tensor's indices, and torch's scalars."""
        kind = operator.overloadpacket
        if kind in COPYING:
            self.tally.wait()
            return
        indices = tensors_in(args[1]) if kind in INDEXING and is_on_gpu(args[0]) else []
        written = tensors_in((args[0] if kind.__name__.endswith("_") else (), kwargs.get("out")))
        for tensor in on_host:
            if any(tensor is index for index in indices):
                self.tally.wait()
            elif tensor.dim() or operator.namespace != "aten" or any(tensor is w for w in written):
                raise RuntimeError(
                    "Expected all tensors to be on the same device, but found cuda:0 and cpu "
                    f"({operator})"
                )
