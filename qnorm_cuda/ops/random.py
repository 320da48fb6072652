"""Counter-based random numbers: who gets which, and the twin of csrc/math/random.h."""

import math

import torch
from torch import Tensor

LOW, STREAM = 0xFFFFFFFF, 1 << 32
MIXER = 0x9E3779B97F4A7C15  # odd and far from small, so that branches' keys do not meet


class Streams:
    """Hands out independent streams to a batch of examples, as (B, K, 3) Philox counters.

    A counter is (seed, example, step). The high half of the step numbers the stream, so a draw is
    the same however the examples are batched and the streams stacked.
    """

    def __init__(self, seed: int, index: Tensor) -> None:
        self.seed, self.index, self.taken = seed, index, 0
        self._first: Tensor | None = None  # the first few counters, which the later ones follow

    def take(self, count: int, times: int = 1) -> Tensor:
        """With `times`, it also sets aside the streams that `next_streams` leads to."""
        if self._first is None or self._first.shape[1] < count:
            first = [(self.seed, 0, number * STREAM) for number in range(max(count, 32))]
            table = self.index.new_tensor([(0, 1, 0), (0, 0, STREAM), *first])
            self._first, self._stride = (
                table[2:].addcmul(self.index[:, None, None], table[0]),
                table[1],
            )
        counter = self._first[:, :count].add(self._stride, alpha=self.taken)
        self.taken += count * times
        return counter

    def branch(self) -> "Streams":
        """Streams under a key of their own, so that they may take as many as they like."""
        self.taken += 1
        return Streams((self.seed * MIXER + self.taken) % 2**63, self.index)


def advance(counter: Tensor) -> None:
    counter[..., 2].add_(1)


def next_streams(counter: Tensor) -> None:
    """Turns one `take` into the next of the same size."""
    counter[..., 2].add_(counter.shape[1] * STREAM)


def later_streams(counter: Tensor, steps: Tensor) -> Tensor:
    """(n, B, K, 3) counters, (n, K) streams after a (B, 1, 3) one. `steps` is on the CPU."""
    return counter + torch.nn.functional.pad(steps[:, None, :, None] * STREAM, (2, 0)).to(counter)


def philox(counter: Tensor, quads: Tensor) -> Tensor:
    """Philox4x32-10: (..., 3) counters and (n,) quads to (..., n, 4) words."""
    seed, example, step = counter[..., None].unbind(-2)
    a, b, c, d = torch.broadcast_tensors(quads, example & LOW, step & LOW, (step >> 32) & LOW)
    key_low, key_high = seed, seed >> 32
    for _ in range(10):
        first, second = 0xD2511F53 * a, 0xCD9E8D57 * c  # these wrap, and keep the right bits
        a, b = ((second >> 32) ^ b ^ key_low) & LOW, second & LOW
        c, d = ((first >> 32) ^ d ^ key_high) & LOW, first & LOW
        key_low, key_high = key_low + 0x9E3779B9, key_high + 0xBB67AE85
    return torch.stack([a, b, c, d], dim=-1)


def to_uniform(words: Tensor, dtype: torch.dtype) -> Tensor:
    return ((words >> 9).to(dtype) + 0.5) / 2**23


def random_words(counter: Tensor, size: int) -> Tensor:
    quads = torch.arange(-(-size // 4), device=counter.device)
    return philox(counter, quads).flatten(-2)[..., :size]


def on_lattice(words: Tensor, point: Tensor, points: int) -> Tensor:
    generator = 1 + ((((words & 511) * (points - 1)) & LOW) >> 9)
    return (words + generator * point * (LOW // max(points, 1))) & LOW


def uniforms(counter: Tensor, size: int, dtype: torch.dtype) -> Tensor:
    return to_uniform(random_words(counter, size), dtype)


def normals(counter: Tensor, size: int, dtype: torch.dtype) -> Tensor:
    pairs = uniforms(counter, size + size % 2, dtype).unflatten(-1, (-1, 2))
    radius, angle = (-2 * pairs[..., 0].log()).sqrt(), 2 * math.pi * (pairs[..., 1] - 0.5)
    return torch.stack([radius * angle.cos(), radius * angle.sin()], -1).flatten(-2)[..., :size]


def metropolis_accepts(counter: Tensor, energy_change: Tensor) -> Tensor:
    word = philox(counter, counter.new_full((1,), LOW))[..., 0, 0]
    return to_uniform(word, torch.float64).log() < -energy_change
