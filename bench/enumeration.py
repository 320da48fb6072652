"""Z_q under the paper's spatial transform of 32×32 images, by trying every transform.

Flips, sizes and offsets are finite, and the angle is cut into equal steps.
"""

import itertools

import torch
from torch import Tensor, nn

import qnorm_cuda as qn
from qnorm_cuda.ops.classes import log_ce
from qnorm_cuda.ops.warp import spatial_warp

SIZES = 8  # 36 to 43 pixels
MOST_OFFSETS = 12


@torch.no_grad()
def loss_table(model: nn.Module, image: Tensor, label: Tensor, angles: int) -> Tensor:
    """Log-losses by flip, size, angle, left and top. Offsets that a size lacks are NaN."""
    table = torch.full((2, SIZES, angles, MOST_OFFSETS, MOST_OFFSETS), torch.nan)
    ranges = torch.tensor([0.5, 0.9, 1.1, -10, 10], dtype=torch.float64)
    for flip, size, angle in itertools.product(range(2), range(SIZES), range(angles)):
        offsets = size + 5
        axes = [[flip], [size], [angle], range(offsets), range(offsets)]
        cells = torch.tensor(list(itertools.product(*axes)), dtype=torch.float64)
        cube = (cells + 0.5) / torch.tensor([2, SIZES, angles, offsets, offsets])
        warped = image.new_empty(1, len(cube), *image.shape)
        spatial_warp("native", warped, image[None], cube[None], ranges, 4, 4)
        log_loss = log_ce("native", model(warped[0]), label.repeat(len(cube)))
        table[flip, size, angle, :offsets, :offsets] = log_loss.view(offsets, offsets)
    return table


def log_z(tables: Tensor, q: float) -> Tensor:
    """From a stack of tables, one an image."""
    cells = 2 * SIZES * tables.shape[3] * (torch.arange(SIZES) + 5.0) ** 2
    terms = q * tables.double() - cells.log()[:, None, None, None]
    return terms.nan_to_num(-torch.inf).flatten(1).logsumexp(1) / q


def looked_up(tables: Tensor, seeds: int) -> tuple[tuple, dict]:
    """A problem whose "image" is its number, to which the transform appends its parameters."""
    angles = tables.shape[3]

    def model(inputs: Tensor) -> Tensor:
        image, flip, scale, angle, left, top = inputs.unbind(1)
        size = (scale * SIZES).long()
        cell = (image, 2 * flip, size, angle * angles, left * (size + 5), top * (size + 5))
        return tables[tuple(index.long() for index in cell)].exp()

    x = torch.arange(len(tables)).repeat(seeds)[:, None].expand(-1, 6).float()
    append = qn.Transform(lambda x, parameters: torch.cat([x[:, :1], parameters], dim=1), 5)
    options = {"perturbation": append, "loss": lambda loss, y: loss, "batch_size": 2**16}
    # The clean input is looked up too, so its other columns must be valid parameters.
    return (model, x * (torch.arange(6) == 0), x[:, 0]), options | {"bounds": None}
