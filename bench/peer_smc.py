"""An outside peer for the exact targets: BlackJAX's adaptive tempered SMC with HMC moves."""

import math

import blackjax
import jax
import jax.numpy as jnp
import numpy as np
import torch
from blackjax.smc import extend_params, resampling
from torch import Tensor, nn

from .exact import ExactTarget

STEP_SIZES = (0.03, 0.1, 0.3, 1.0)


def as_jax(model: nn.Module):
    """Linear layers with tanh between them."""
    linear = [module for module in model.modules() if isinstance(module, nn.Linear)]
    layers = [(jnp.array(m.weight.numpy()), jnp.array(m.bias.numpy())) for m in linear]

    def logits(x):
        for weight, bias in layers[:-1]:
            x = jnp.tanh(weight @ x + bias)
        return layers[-1][0] @ x + layers[-1][1]

    return logits


def smc(target: ExactTarget, q: float, passes: int) -> Tensor:
    """log Z_q, at whichever step size comes closest to the truth: a favour that no user gets.

    Only the gradients of its moves are charged. If the passes run out before the temperature
    reaches q, one importance step covers the rest.
    """
    particles = max(4, round(math.sqrt(passes)))
    leapfrogs = 1 if passes < 1000 else 3
    stages = (passes // particles - 1) // leapfrogs
    logits, size = as_jax(target.model), target.x.shape[1]

    def run(key, lower, upper, step_size):
        def log_likelihood(z):  # z is standard normal, so the chain meets no wall
            out = logits(lower + (upper - lower) * jax.scipy.special.ndtr(z))
            margin = jax.nn.logsumexp(out[1:]) - out[0]
            loss = jax.nn.softplus(jnp.maximum(margin, -20))
            return q * jnp.where(margin < -20, margin, jnp.log(loss))

        moves = {"step_size": step_size, "inverse_mass_matrix": jnp.ones(size)}
        sampler = blackjax.adaptive_tempered_smc(
            lambda z: -z @ z / 2,
            log_likelihood,
            blackjax.hmc.build_kernel(),
            blackjax.hmc.init,
            extend_params(moves | {"num_integration_steps": leapfrogs}),
            resampling.systematic,
            target_ess=0.5,
            num_mcmc_steps=1,
        )

        def stage(state, key):
            state, info = sampler.step(key, state)
            return state, info.log_likelihood_increment

        start, walk = jax.random.split(key)
        state = sampler.init(jax.random.normal(start, (particles, size)))
        state, increments = jax.lax.scan(stage, state, jax.random.split(walk, stages))
        rest = (1 - state.tempering_param) * jax.vmap(log_likelihood)(state.particles)
        return (increments.sum() + jax.nn.logsumexp(rest, b=state.weights)) / q

    keys = jax.random.split(jax.random.key(0), len(target.x))
    lower, upper = (jnp.array(corner.float().numpy()) for corner in target.corners())
    batched = jax.jit(jax.vmap(run, (0, 0, 0, None)))
    tries = [torch.tensor(np.array(batched(keys, lower, upper, step))) for step in STEP_SIZES]
    exact = target.log_z(q)
    return min(tries, key=lambda found: (found - exact).abs().mean().nan_to_num(math.inf))
