"""A classifier's margins: how far a wrong class's logit lies above the label's."""

import math
from typing import Annotated

import torch
from torch import Tensor

from .operator import Operator
from .signature import Spec

Classes = Annotated[Tensor, Spec("B", torch.int64)]
Margins = Annotated[Tensor, Spec("B", written=True)]


@Operator
def class_margins(
    logits: Annotated[Tensor, Spec("B C")],
    labels: Classes,
    rivals: Classes,
    lead: Margins,
    margin: Margins,
    slope: Annotated[Tensor, Spec("B C", written=True)],
) -> None:
    """`lead` is the best wrong class's margin, and is positive exactly where the model is wrong.

    So a NaN gives inf, and a tie that argmax gives to a wrong class gives the least normal number.
    `margin` is that of the class in `rivals`, or of the best where that is -1, and `slope` is its
    gradient in the logits.
    """
    classes, limits = logits.shape[1], torch.finfo(logits.dtype)
    every, labels = torch.arange(classes, device=logits.device), labels.clamp(0, classes - 1)
    is_label = every == labels[:, None]
    ranks = logits.nan_to_num(math.inf, math.inf, limits.min).masked_fill(is_label, -math.inf)
    leader = ranks.argmax(1)
    aim = rivals.clamp_max(classes - 1).where(rivals >= 0, leader)
    true, best, aimed = logits.gather(1, torch.stack([labels, leader, aim], dim=1)).unbind(1)
    gap = (best - true).nan_to_num(math.inf, math.inf, -math.inf)
    lead.copy_(gap.masked_fill((gap == 0) & (leader < labels), limits.tiny))
    margin.copy_(aimed - true)
    slope.copy_((every == aim[:, None]).to(slope) - is_label.to(slope))
