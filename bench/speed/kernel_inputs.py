"""Random arguments for each kernel, like those that it meets in use."""

import math
from typing import Any

import torch

from qnorm_cuda.ops import OPERATORS
from qnorm_cuda.ops.selfcheck import example_arguments

from .peers import EPS

Arguments = dict[str, Any]


def make_arguments(name: str, shape: tuple[int, ...], device: torch.device, seed: int) -> Arguments:
    """For a (B, C, H, W) batch, with one draw of each example."""
    operator, (examples, channels, height, width) = OPERATORS[name], shape
    sizes = {"B": examples, "K": 1, "M": 1, "S": 1, "D": math.prod(shape[1:]), "points": 1}
    sizes |= {"C": channels, "H": height, "W": width, "Y": height, "X": width}
    sizes |= {"pad_height": height // 8, "pad_width": width // 8}
    if name == "log_cross_entropy":
        sizes["C"] = sizes["D"]
    if name == "walk_step":
        sizes |= {"K": channels, "P": width}
    values = example_arguments(operator, torch.float32, seed, **sizes)
    arguments = dict(zip(operator.signature.names, values, strict=True))
    _make_typical(name, arguments)
    return {k: v.to(device) if torch.is_tensor(v) else v for k, v in arguments.items()}


def _make_typical(name: str, given: Arguments) -> None:
    if "lower" in given:
        x = given["upper"] - 1
        lower, upper = (x - EPS).clamp_(min=0), (x + EPS).clamp_(max=1)
        given.update(lower=lower, upper=upper)
        for point in {"position", "proposal"} & given.keys():
            given[point] = torch.lerp(lower[:, None], upper[:, None], given[point].abs_())
    if name.endswith("_turn"):
        # Short steps, so that moves are accepted, which is the dearer case.
        for step_size in {"step_size", "next_step_size"} & given.keys():
            given[step_size].fill_(1e-4)
    if "pull" in given:
        given["pull"].fill_(1)
    if "stride" in given:
        given["stride"].fill_(EPS / 40)
    if "point" in given:
        given["point"].zero_()
    if "logits" in given:
        given["logits"].div_(10)
    if "theta" in given:
        given["theta"].mul_(0.15).add_(torch.eye(2, 3))
    if "ranges" in given:
        given["ranges"][3:] /= 3
    if "q" in given:
        given["q"].copy_(torch.tensor([1, 10, 100]))
        given["log_loss"].mul_(0.3)  # or exp underflows, which slows torch's down
        given["sums"][...] = torch.tensor([-math.inf, 0])
