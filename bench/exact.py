"""Models whose Z_q is known exactly. The tests use them too."""

import math
from collections.abc import Callable
from dataclasses import dataclass

import torch
from torch import Tensor, nn

import qnorm_cuda as qn


@dataclass(frozen=True)
class ExactTarget:
    """Class 0 is the true one, and inputs lie in [0, 1]."""

    model: nn.Module
    x: Tensor
    eps: float

    @property
    def y(self) -> Tensor:
        return torch.zeros(len(self.x), dtype=torch.int64)

    def corners(self) -> tuple[Tensor, Tensor]:
        x = self.x.double()
        return (x - self.eps).clamp(0, 1), (x + self.eps).clamp(0, 1)

    def log_z(self, q: float) -> Tensor:
        raise NotImplementedError


class LinearModes(ExactTarget):
    """A linear model with margins so wide that the loss is a sum of exp(v·x + b), one a rival."""

    def log_moment(self, v: Tensor) -> Tensor:
        """log E[exp(v·x)] for (n, D) directions, as (B, n)."""
        lower, upper = (corner[:, None] for corner in self.corners())
        a = (v * (upper - lower) / 2).abs().clamp_min(1e-12)
        return (v * (lower + upper) / 2 + a + (-(-2 * a).expm1() / (2 * a)).log()).sum(-1)

    def log_z(self, q: float) -> Tensor:
        """It is differentiable in the model's parameters, if they ask for that."""
        weight, bias = (p.cpu().double() for p in self.model.parameters())
        v, b = weight[1:] - weight[0], bias[1:] - bias[0]
        if len(v) == 1:
            return b + self.log_moment(q * v)[:, 0] / q
        if len(v) != 2 or q != int(q):
            raise ValueError("the binomial sum needs two modes and a whole q")
        counts = torch.tensor([[j, q - j] for j in range(int(q) + 1)], dtype=torch.float64)
        log_binomial = math.lgamma(q + 1) - (counts + 1).lgamma().sum(1)
        return (log_binomial + counts @ b + self.log_moment(counts @ v)).logsumexp(1) / q


class Quadrature(ExactTarget):
    """Any model on two inputs, by Simpson's rule on a grid that is denser towards the walls."""

    def log_z(self, q: float, points: int = 801) -> Tensor:
        t = torch.linspace(0, math.pi, points, dtype=torch.float64)
        simpson = 2 + 2 * (torch.arange(points) % 2)  # the ends have no weight anyway
        weights = simpson * t.sin().clamp_min(0)
        log_weights = (weights.outer(weights) / weights.sum() ** 2).log().flatten()
        grid = torch.cartesian_prod(*[(1 - t.cos()) / 2] * 2)
        values = []
        for lower, upper in zip(*self.corners(), strict=True):
            with torch.no_grad():
                logits = self.model(torch.lerp(lower, upper, grid).to(self.x)).double()
            loss = nn.functional.softplus(logits[:, 1:].logsumexp(1) - logits[:, 0])
            values.append((q * loss.log() + log_weights).logsumexp(0) / q)
        return torch.stack(values)


def linear_modes(
    modes: int, size: int = 784, examples: int = 8, scale: float = 0.12, seed: int = 0
) -> LinearModes:
    """With two modes and the defaults, this is the standard instance."""
    generator = torch.Generator().manual_seed(seed)
    model = nn.Linear(size, 1 + modes).requires_grad_(False)
    model.weight.zero_()[1:] = scale * torch.randn(modes, size, generator=generator)
    model.bias.zero_()[1:] = -70
    return LinearModes(model, torch.rand(examples, size, generator=generator), eps=0.3)


def small_network(examples: int = 8, seed: int = 0) -> Quadrature:
    """A tanh network on two inputs, whose loss peaks in corners, on walls and in the interior."""
    generator = torch.Generator().manual_seed(seed)
    model = nn.Sequential(nn.Linear(2, 16), nn.Tanh(), nn.Linear(16, 3)).requires_grad_(False)
    first, last = model[0], model[2]
    first.weight.normal_(0, 4, generator=generator)
    first.bias.copy_(-(first.weight * torch.rand(16, 2, generator=generator)).sum(1))
    last.weight.normal_(0, 0.5, generator=generator)
    last.bias.zero_()
    return Quadrature(model, torch.rand(examples, 2, generator=generator), eps=0.3)


class Exponent(nn.Module):
    """A classifier whose loss is the sum of exp(f(u) - MARGIN) over f's columns, for u = 2x - 1."""

    MARGIN = 60  # so wide that cross-entropy is this sum, to the last bit

    def __init__(self, f: Callable[[Tensor], Tensor]) -> None:
        super().__init__()
        self.f = f

    def forward(self, x: Tensor) -> Tensor:
        return nn.functional.pad(self.f(2 * x - 1).view(len(x), -1) - self.MARGIN, (1, 0))


@dataclass(frozen=True)
class Awkward(ExactTarget):
    """A loss on the whole cube that no tilt is like. `log_moment` is log E[(sum of exp f)^q]."""

    log_moment: Callable[[float], Tensor]

    def log_z(self, q: float) -> Tensor:
        return (self.log_moment(q) / q - Exponent.MARGIN).reshape(1)


def awkward(size: int, f: Callable[[Tensor], Tensor], moment: Callable[[float], Tensor]) -> Awkward:
    return Awkward(Exponent(f), torch.full((1, size), 0.5), 0.5, moment)


def line(points: int) -> tuple[Tensor, Tensor]:
    """Nodes in [-1, 1] that are denser towards the ends, and the logs of their shares."""
    t = (torch.arange(points, dtype=torch.float64) + 0.5) * math.pi / points
    return t.cos(), (t.sin() / t.sin().sum()).log()


def separable(size: int, g: Callable[[Tensor], Tensor]) -> Awkward:
    """exp of the sum of g(u), which is a product of one-dimensional integrals."""
    u, log_share = line(8000)
    heights = g(u[:, None].expand(-1, size))
    return awkward(
        size, lambda u: g(u).sum(1), lambda q: (q * heights.T + log_share).logsumexp(1).sum()
    )


def peak(size: int, c: float) -> Awkward:
    """One narrow mode, inside the cube."""
    return separable(size, lambda u: -c * (u - 0.3).square())


def ripples(size: int, c: float, seed: int = 0) -> Awkward:
    """Each coordinate has a few peaks of unequal height."""
    phases = 2 * math.pi * torch.rand(2, size, generator=torch.Generator().manual_seed(seed))
    return separable(size, lambda u: c * ((3 * u + phases[0]).sin() + (8 * u + phases[1]).sin()))


def chain(size: int, c: float) -> Awkward:
    """exp(c Σ u_i u_i+1). Each change of sign is a local peak. It is summed by transfer matrix."""
    u, log_share = line(400)

    def log_moment(q: float) -> Tensor:
        message = log_share
        for _ in range(size - 1):
            message = (message + q * c * u.outer(u)).logsumexp(1) + log_share
        return message.logsumexp(0)

    return awkward(size, lambda u: c * (u[:, 1:] * u[:, :-1]).sum(1), log_moment)


def equal_rivals(count: int, block: int, w: float) -> Awkward:
    """Each rival's margin is w times the sum of its own block of inputs. It needs a whole q.

    The moment over q! is a coefficient in a power of one rival's series of moments over factorials.
    """

    def log_moment(q: float) -> Tensor:
        j = torch.arange(int(q) + 1)
        a, lag = (w * j.double()).clamp_min(1e-12), j[:, None] - j
        series = block * (a + (-(-2 * a).expm1() / (2 * a)).log()) - (j.double() + 1).lgamma()
        product, shifted = series, series[lag].where(lag >= 0, -math.inf)
        for _ in range(count - 1):
            product = (product + shifted).logsumexp(1)
        return product[-1] + math.lgamma(q + 1)

    return awkward(count * block, lambda u: w * u.view(-1, count, block).sum(2), log_moment)


@dataclass(frozen=True)
class LinearRivals:
    """A linear model with one or two rivals, under Gaussian or ℓ2 noise with no bounds.

    The loss sees the noise only along the rivals' weights, so Z_q is an integral in a plane. It is
    summed on a grid that zooms in on wherever the integrand is within `DEPTH` nats of its peak.
    """

    model: nn.Linear
    x: Tensor

    DEPTH, POINTS, ZOOMS = 30, 401, 3

    @property
    def y(self) -> Tensor:
        return torch.zeros(len(self.x), dtype=torch.int64)

    def log_z(self, q: float, noise: qn.Gaussian | qn.L2Ball) -> Tensor:
        weight, bias = (p.detach().cpu().double() for p in self.model.parameters())
        v, size = weight[1:] - weight[0], self.x.shape[1]
        clean = self.x.cpu().double() @ v.T + bias[1:] - bias[0]
        if isinstance(noise, qn.Gaussian):
            v = v * torch.as_tensor(noise.sigma)
            reach = 9 + q * float(v.norm(dim=1).max())
        else:
            v, reach = v * torch.as_tensor(noise.eps), 1
            size = int(torch.as_tensor(noise.eps).expand(size).count_nonzero())
        in_plane, rank = torch.linalg.qr(v.T).R, len(v)

        def log_density(t: Tensor) -> Tensor:
            square = t.square().sum(1)
            if isinstance(noise, qn.Gaussian):
                return -square / 2 - rank / 2 * math.log(2 * math.pi)
            ratio = math.lgamma(size / 2 + 1) - math.lgamma((size - rank) / 2 + 1)
            inside = torch.xlogy((size - rank) / 2, 1 - square).where(square < 1, -math.inf)
            return ratio - rank / 2 * math.log(math.pi) + inside

        def integral(margins: Tensor) -> Tensor:
            sides = [(-reach, reach)] * rank
            for _ in range(self.ZOOMS):
                axes = [torch.linspace(*side, self.POINTS, dtype=torch.float64) for side in sides]
                cell = torch.stack([axis[1] - axis[0] for axis in axes])
                t = torch.cartesian_prod(*axes).view(-1, rank)
                margin = (margins + t @ in_plane).logsumexp(1)
                log_loss = nn.functional.softplus(margin).log().where(margin > -40, margin)
                terms = q * log_loss + log_density(t)
                least, most = t[terms > terms.max() - self.DEPTH].aminmax(dim=0)
                sides = list(zip(least - 2 * cell, most + 2 * cell, strict=True))
            return (terms.logsumexp(0) + cell.log().sum()) / q

        return torch.stack([integral(margins) for margins in clean])


def linear_rivals(rivals: int, margin: float, **settings: float) -> LinearRivals:
    """The weights of `linear_modes`, with each rival's logit lowered by `margin`."""
    target = linear_modes(rivals, **settings)
    target.model.bias[1:] = -margin
    return LinearRivals(target.model, target.x)
