"""The running mean of gradients that a kept tilt is made from."""

from typing import Annotated

import torch
from torch import Tensor

from .operator import Operator
from .signature import PerRow, PerTileOut, Rows, RowsOut, Spec
from .tiles import tile_sums


@Operator
def follow_gradient(
    slope: RowsOut,
    squares: PerTileOut,
    gradient: Rows,
    weight: PerRow,
    rate: PerRow,
    usual: Annotated[Tensor, Spec("B K T", torch.float64)],
) -> None:
    """Moves each slope a share `rate` of the way to gradient / weight, whose `squares` it sums.

    The rate shrinks as far as they exceed the `usual` ones, and is 0 if they are not finite.
    """
    aim = gradient / weight[..., None]
    squares.copy_(tile_sums(aim.double().square()))
    share = (rate * (usual.sum(-1) / squares.sum(-1)).clamp_max(1)).to(slope)[..., None]
    slope.copy_(slope.lerp(aim, share).where(share > 0, slope))
