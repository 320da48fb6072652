import pytest
import torch
from scipy import stats

from qnorm_cuda.ops.box import box_uniform
from qnorm_cuda.ops.random import Streams, advance, normals, philox


def signed(high, low):
    return ((high << 32 | low) + 2**63) % 2**64 - 2**63


# Known-answer vectors of Random123's philox4x32-10.
@pytest.mark.parametrize(
    ("words", "key", "expected"),
    [
        ([0] * 4, [0] * 2, [0x6627E8D5, 0xE169C58D, 0xBC57AC4C, 0x9B00DBD8]),
        ([0xFFFFFFFF] * 4, [0xFFFFFFFF] * 2, [0x408F276D, 0x41C83B0E, 0xA20BC7C6, 0x6D5451FD]),
        (
            [0x243F6A88, 0x85A308D3, 0x13198A2E, 0x03707344],
            [0xA4093822, 0x299F31D0],
            [0xD16CFE09, 0x94FDCCEB, 0x5001E420, 0x24126EA1],
        ),
    ],
)
def test_philox_known_answers(words, key, expected):
    counter = torch.tensor([signed(key[1], key[0]), words[1], signed(words[3], words[2])])
    assert philox(counter, torch.tensor(words[:1]))[0].tolist() == expected


def test_box_draws_are_uniform_and_uncorrelated(runner):
    lower = torch.rand(2, 20_001, device=runner.device)
    upper = lower + torch.rand_like(lower) + 0.1
    counter = Streams(-5, torch.arange(2, device=runner.device)).take(2)
    rows = []
    for _ in range(2):
        position = lower.new_empty(2, 2, 20_001)
        box_uniform(runner.backend, position, lower, upper, counter)
        rows.append(((position - lower[:, None]) / (upper - lower)[:, None]).flatten(0, 1).cpu())
        advance(counter)
    fractions = torch.cat(rows)
    assert 0 <= fractions.min() <= fractions.max() <= 1
    assert stats.kstest(fractions.flatten(), "uniform").pvalue > 1e-3
    assert (fractions.corrcoef() - torch.eye(8)).abs().max() < 4 / 20_001**0.5


def test_normals_are_normal():
    drawn = normals(Streams(1, torch.arange(1)).take(1), 100_001, torch.float32)
    assert stats.kstest(drawn.flatten(), "norm").pvalue > 1e-3


def test_streams_do_not_depend_on_batching_or_stacking():
    whole = Streams(7, torch.arange(4)).take(3)
    part = Streams(7, torch.tensor([2, 3]))
    assert torch.equal(torch.cat([part.take(1), part.take(2)], dim=1), whole[2:])
