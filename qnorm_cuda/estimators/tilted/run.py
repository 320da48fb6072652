"""One batch, from the search to the judged result."""

import math

import torch
from torch import Tensor

from ...ops.random import Streams
from ...perturbations.box import Box
from ...samplers.tilt import margin_of
from ...target.target import Target
from ..adaptive import judged, pool
from ..attack import ascend
from ..outcome import Outcome
from .plan import Plan, make_plan, scouts_for
from .scoring import anneal, importance_sample
from .search import Findings, Search, finite_mean

STEEPEST_Q = 1e4  # the search for the worst case runs at this q


def adaptive_hmc(
    target: Target, box: Box, streams: Streams, powers: tuple[float, ...], budget: int
) -> list[Outcome]:
    search = Search(target, box, streams, scouts_for(budget))
    outcomes, proven = {}, torch.full_like(target.worst.log_loss, -math.inf)
    for q in sorted(set(powers)):
        found = outcomes[q] = at_one_q(search, q, budget, proven)
        assert found.stderr is not None
        proven = proven.fmax(found.log_value - 2 * found.stderr)
    return [outcomes[q] for q in powers]


def at_one_q(search: Search, q: float, budget: int, proven: Tensor) -> Outcome:
    """`proven` is what smaller q have shown log Z_q to reach, since it never falls as q grows."""
    target, streams = search.target, search.streams
    plan = make_plan(budget, q, search.scouts.aims.shape[1], target.x.shape[1])
    if q == math.inf:  # any pass may be the result, so none is only a search
        search.run(STEEPEST_Q, plan)
        target.remember_clean()
        start = target.worst.point[:, None].clone()
        target.forward(ascend(target, search.box, start, int(plan.scoring - 0.5)))
        return Outcome(target.worst.log_loss.clone(), torch.zeros_like(target.worst.log_loss))

    with target.searching():
        findings = search.run(q, plan)
    diagnostics = {}
    if plan.anneal:
        replicates, diagnostics["acceptance"] = anneal(
            target, findings, streams, q, int(plan.scoring)
        )
    else:
        replicates = importance_sample(target, findings.mixture, streams, q, int(2 * plan.scoring))
    log_value, stderr = pool(replicates, q)
    room = headroom(search, findings, plan, q, log_value).fmax(proven - log_value)
    return judged(log_value, stderr, room, diagnostics)


def headroom(search: Search, findings: Findings, plan: Plan, q: float, log_value: Tensor) -> Tensor:
    """A guess at how much a longer search would add to log Z_q. It only ever sets a flag.

    On a rough target a short fit leaves part of its climb undone, may drop a close runner-up too
    soon, and misses more the further the losses it met lie above the estimate. The weights were
    fitted on the standard MNIST network at a budget of 30.
    """
    margin, slope = margin_of(log_value)
    start, _ = margin_of(finite_mean(search.scouts.log_loss.double().T))
    climb = (slope * (margin - start)).nan_to_num(0, 0, 0).clamp_min(0)
    closeness = (findings.runner_up - log_value + 0.2).nan_to_num(0, 0, 0).clamp_min(0)
    overhang = (search.target.worst.log_loss - log_value).nan_to_num(0, 0, 0)
    roughness = (q * findings.spread / 2).clamp_max(1)
    effort = plan.finalists * plan.final_steps
    return findings.rise + roughness * (0.1 * climb + 2.9 * closeness + 0.16 * overhang) / effort
