"""Each kernel's work as one would write it in torch, with torch's own random numbers.

Unlike the twins, these guard against no NaN, sum in float32, and return their results by name.
"""

import math

import torch
from torch.nn.functional import affine_grid, grid_sample, softplus


class TorchRandom:
    uniform = staticmethod(torch.rand_like)
    normal = staticmethod(torch.randn_like)

    @staticmethod
    def accepts(energy_change):
        return torch.rand_like(energy_change).log() < -energy_change


def reflect(position, momentum, lower, upper):
    width = upper - lower
    bounces = ((position - lower) / width).floor()
    inside = position - bounces * width
    mirrored = bounces.int().bitwise_and(1).bool()
    return (lower + upper - inside).where(mirrored, inside), (-momentum).where(mirrored, momentum)


def hmc_leapfrog(proposal, momentum, proposal_gradient, lower, upper, step_size, temperature, **_):
    momentum = momentum.addcmul(proposal_gradient, (step_size * temperature)[..., None])
    moved = proposal.addcmul(momentum, step_size[..., None])
    proposal, momentum = reflect(moved, momentum, lower[:, None], upper[:, None])
    return {"proposal": proposal, "momentum": momentum}


def hmc_turn(
    proposal,
    momentum,
    position,
    gradient,
    log_loss,
    kinetic,
    proposal_gradient,
    proposal_log_loss,
    lower,
    upper,
    step_size,
    temperature,
    next_temperature,
    random=TorchRandom,
    **_,
):
    final = momentum.addcmul(proposal_gradient, (step_size * temperature / 2)[..., None])
    change = final.square().sum(-1) / 2 - kinetic.sum(-1)
    accept = random.accepts(change + temperature * (log_loss - proposal_log_loss))
    position = proposal.where(accept[..., None], position)
    gradient = proposal_gradient.where(accept[..., None], gradient)
    fresh = random.normal(position)
    return hmc_leapfrog(
        position, fresh, gradient, lower, upper, step_size, next_temperature / 2
    ) | {
        "position": position,
        "gradient": gradient,
        "log_loss": proposal_log_loss.where(accept, log_loss),
        "kinetic": fresh.square().sum(-1) / 2,
    }


def box_uniform(position, lower, upper, random=TorchRandom, **_):
    return {"position": torch.lerp(lower[:, None], upper[:, None], random.uniform(position))}


def pgd_step(position, gradient, lower, upper, stride, **_):
    position.addcmul_(gradient.sign(), stride[:, None]).clamp_(lower[:, None], upper[:, None])
    return {"position": position}


class Tilt:
    def __init__(self, a, lower, upper):
        self.centre, self.half = (lower + upper)[:, None] / 2, (upper - lower)[:, None] / 2
        self.sign, self.rate = a.sign(), a.abs().clamp_min(1e-12)
        self.mass = -(-2 * self.rate).expm1()

    def depth_of(self, position):
        return 1 - self.sign * (position - self.centre) / self.half

    def quantile(self, chance):
        depth = -(-chance * self.mass).log1p() / self.rate
        return self.centre + self.sign * self.half * (1 - depth)

    def log_density(self, depth):
        return (2 * self.rate / self.mass).log() - self.rate * depth


def tilt_draw(position, tilts, lower, upper, random=TorchRandom, **_):
    return {"position": Tilt(tilts, lower, upper).quantile(random.uniform(position))}


def tilt_log_density(tilts, position, lower, upper, **_):
    tilt = Tilt(tilts, lower, upper)
    return {"log_density": tilt.log_density(tilt.depth_of(position)).sum(-1)}


def tilt_update(tilt, position, gradient, lower, upper, power, rate, random=TorchRandom, **_):
    old, rate = Tilt(tilt, lower, upper), rate[..., None]
    depth, far = old.depth_of(position), 1 - old.mass
    kernel = depth - 2 * ((old.rate * (depth - 2)).exp() - far) / old.mass
    weight = kernel / (1 / old.rate - 4 * old.rate * far / old.mass.square())
    weight = torch.where(old.rate < 0.2, 1.5 * depth * (2 - depth), weight)
    pull = power[..., None] * gradient * old.half
    step = (pull - tilt) * weight / (1 + rate * (weight - 1))
    step_rms, tilt_rms = (t.square().mean(-1, keepdim=True).sqrt() for t in (step, tilt))
    moved = tilt + rate.minimum((1 + tilt_rms).clamp_min(2.5) / step_rms) * step
    new = Tilt(moved, lower, upper)
    mean_depth = 1 / new.rate - 2 * (1 - new.mass) / new.mass
    mean_depth = torch.where(new.rate < 0.1, 1 - new.rate / 3, mean_depth)
    return {
        "tilt": moved,
        "position": new.quantile(random.uniform(position)),
        "log_density": old.log_density(depth).sum(-1),
        "gain": (pull * (new.sign * (1 - mean_depth) - old.sign * (1 - depth))).sum(-1),
        "divergence": new.log_density(mean_depth).sum(-1),
    }


def anneal_turn(
    slope,
    proposal,
    proposal_momentum,
    latent,
    momentum,
    force,
    residual,
    kinetic,
    gradient,
    proposal_residual,
    tilt,
    lower,
    upper,
    power,
    step_size,
    temperature,
    next_step_size,
    next_temperature,
    persistence,
    random=TorchRandom,
    **_,
):
    shape = Tilt(tilt, lower, upper)
    proposal_force = (gradient * shape.half - tilt / power[..., None]) * slope
    kick = (step_size * temperature / 2)[..., None] * proposal_force
    change = (kick * (proposal_momentum + kick / 2)).sum(-1) - kinetic.sum(-1)
    accept = random.accepts(change + temperature * (residual - proposal_residual))[..., None]
    latent, force = proposal.where(accept, latent), proposal_force.where(accept, force)
    momentum = (proposal_momentum + kick).where(accept, -momentum)

    kept, angle = persistence[..., None], next_step_size[..., None]
    momentum = kept * momentum + (1 - kept**2).sqrt() * random.normal(momentum)
    kick = angle * next_temperature[..., None] / 2 * force
    kicked = momentum + kick
    proposal = latent * angle.cos() + kicked * angle.sin()
    chance = torch.special.ndtr(proposal).clamp_max(1 - 1e-7)
    density = (-proposal.square() / 2).exp() / math.sqrt(2 * math.pi)
    return {
        "latent": latent,
        "force": force,
        "momentum": momentum,
        "kinetic": -(kick * (momentum + kick / 2)).sum(-1),
        "proposal": proposal,
        "proposal_momentum": kicked * angle.cos() - latent * angle.sin(),
        "position": shape.quantile(chance),
        "slope": -shape.sign * density * shape.mass / (shape.rate * (1 - chance * shape.mass)),
    }


def log_cross_entropy(logits, labels, **_):
    rivals = logits.scatter(1, labels[:, None], -math.inf)
    total = rivals.logsumexp(1, keepdim=True)
    margin = total - logits.gather(1, labels[:, None])
    loss = softplus(margin)
    slope = margin.sigmoid() / loss
    gradient = (slope * (rivals - total).exp()).scatter_(1, labels[:, None], -slope)
    return {"log_loss": loss.log()[:, 0], "gradient": gradient}


def qnorm_accumulate(log_loss, q, **_):
    peak, q = log_loss.amax(1, keepdim=True), q.float()
    mass = (q[:, None] * (log_loss - peak)[:, None]).exp().sum(-1)
    return {"sums": torch.stack([peak.expand_as(mass), mass], -1)}


def keep_worst(inputs, log_loss, worst_input, worst_log_loss, **_):
    beaten = log_loss > worst_log_loss[:, :1]
    return {
        "worst_input": inputs[:, 0].where(beaten, worst_input),
        "worst_log_loss": log_loss.maximum(worst_log_loss),
    }


def affine_warp(images, theta, **_):
    grid = affine_grid(theta[:, 0], images.shape, align_corners=False)
    return {"warped": grid_sample(images, grid, align_corners=False)}


def spatial_warp(images, cube, ranges, pad_height, pad_width, **_):
    """For square images. The whole transform becomes one grid, and a mask for the corners."""
    size, pad = images.shape[-1], pad_width
    padded = size + 2 * pad
    flip, scale, rotation, left, top = cube[..., None].unbind(-2)
    resized = (padded * ranges[1].lerp(ranges[2], scale)).floor()
    left, top = ((side * (resized - size + 1)).floor().float() for side in (left, top))
    angle, resized = ranges[3].lerp(ranges[4], rotation).deg2rad().float(), resized.float()
    pixels, centre = torch.arange(size, device=images.device), (resized - 1) / 2
    across, down = pixels + left - centre, pixels[:, None] + top - centre
    x = (angle.cos() * across - angle.sin() * down + centre).round()
    y = (angle.sin() * across + angle.cos() * down + centre).round()
    inside = (x.minimum(y) >= 0) & (x.maximum(y) < resized)
    x, y = (((at + 0.5) * (padded / resized) - 0.5).clamp(0, padded - 1) - pad for at in (x, y))
    grid = torch.stack([x.where(flip >= ranges[0], size - 1 - x), y], -1) * (2 / (size - 1)) - 1
    warped = grid_sample(images, grid, padding_mode="reflection", align_corners=True)
    return {"warped": warped * inside[:, None]}


def walk_step(
    log_loss, cube, proposal, proposal_log_loss, temperature, step_size, random=TorchRandom, **_
):
    accept = random.accepts(temperature * (log_loss - proposal_log_loss))
    cube = proposal.where(accept[..., None], cube)
    moved = cube + step_size * random.normal(cube)
    return {
        "log_loss": proposal_log_loss.where(accept, log_loss),
        "cube": cube,
        "proposal": (moved - 2 * (moved / 2).round()).abs(),
    }
