"""The check that a model is what the estimators take it for: a fixed function of each row alone.

It costs two forwards. The first scores the clean inputs. The second has the same shape, so that it
rounds alike, but other rows in other places. Only if they show something odd do more passes follow.
"""

import contextlib
import functools
import math
import pickle
import random
from typing import Any, NamedTuple

import numpy as np
import torch
from torch import Tensor

from ..messages import Notice, UsageError
from ..ops.random import Streams
from .backward import NoGradient, input_gradient
from .batching import is_out_of_memory
from .outputs import could_be_probabilities, find_scores
from .problem import UNDERFLOW, Problem, Scores
from .task import CrossEntropy
from .trees import tensors_in
from .watch import script_ends_in_sigmoid

CLEAN_PASSES = 1
FOLLOW_UP_PASSES = 6  # enough for all but a doubtful gradient on a few examples
# How far outputs may move by rounding alone, as a share of the largest.
ROUNDING, TF32_ROUNDING, HALF_ROUNDING = 1e-4, 1e-2, 5e-2
USUAL_SHARE = 0.03  # of those limits, which rounding seldom passes
HALVES = (torch.float16, torch.bfloat16)

# A gradient is tried on this many rows, over these shares of the way between two draws.
GRADIENT_TRIALS, SHORT_STEP, LONG_STEP = 8, 1 / 8, 1
FAR = 100  # probabilities stay in [0, 1] even on inputs this large, and logits seldom do
MANY_ROWS = 8  # fewer logits than this often lie in [0, 1] by chance

FAILS_AGAIN = (
    "The model has already run once on these inputs. If it keeps state between calls, reset that "
    "at the start of its forward."
)
RANDOM = Notice(
    "random",
    "the model is random in eval mode: the same input gave two losses, and a search would take "
    "its luck for a weakness. Turn its noise or dropout off, or fix its seed. mc and MonteCarlo "
    "take it as it is, and average over its noise too. So do attack and min_distance with repeats=",
)
STATEFUL = Notice(
    "stateful",
    "the model keeps state between calls, or draws noise from a generator of its own: the same "
    "input gave two losses, so reset the state at the start of its forward, and freeze any "
    "observers. mc takes noise that comes from torch's own generator",
)
MIXES_ROWS = Notice(
    "mixes rows",
    "a row's output depends on the other rows of its batch, so every figure would depend on "
    "batch_size. The usual cause is BatchNorm on batch statistics: give it running statistics",
)
FAULTS = (RANDOM, STATEFUL, MIXES_ROWS)
PROBABILITIES = (
    "the model's outputs look like probabilities, and the logits behind them cannot be reached: "
    "pass outputs='probabilities' (--outputs probabilities). If they are logits, give the "
    "cross-entropy as loss=, and for a single logit y as floats"
)
MISLEADING = (
    "the model's gradient does not predict how its output changes, so a search that follows it "
    "would find it far more robust than it is. Part of the input's path is detached, cast to "
    "integers or run under no_grad: give that step a straight-through estimator, as in "
    "x + (f(x) - x).detach(), or use a method that needs no gradient: mc, or ps_mh"
)


class Sight(NamedTuple):
    """What one forward gave for each row."""

    outputs: Tensor  # the logits, or else all the outputs side by side
    log_loss: Tensor
    as_returned: Any = None

    def rows(self, chosen: Tensor) -> "Sight":
        return Sight(self.outputs[chosen], self.log_loss[chosen])


def probe(problem: Problem) -> Notice | None:
    """Scores the clean inputs into `problem.clean`, and returns any of the model's `FAULTS`."""
    model, task = problem.model, problem.task
    every, is_first = torch.arange(len(problem), device=problem.device), not model.has_traits
    with torch.set_grad_enabled(is_first and problem.uses_gradient):  # to see the gradient's path
        clean = look(problem, every, problem.x.detach().requires_grad_(torch.is_grad_enabled()))
    clean = Sight(clean.outputs.detach(), clean.log_loss.detach(), clean.as_returned)
    log_loss, logits = clean.log_loss[:, None], clean.outputs[:, None, : task.width]
    problem.clean = Scores(log_loss, logits, log_loss, log_loss[:, :0], logits[..., :0])
    task.check_losses()
    if (log_loss < UNDERFLOW).any():
        problem.may_go_flat = task.may_go_flat(clean.as_returned, problem.y)
    model.traits.squashes &= task.width > 0  # only classes need logits
    try:
        fault = find_fault(problem, clean, every)
        if is_first:
            require_logits(problem, clean, every)
        if is_first and problem.uses_gradient and not fault and not model.may_mix_rows:
            check_gradient(problem, clean, every)
    except Exception as error:
        if is_out_of_memory(error):
            model.has_traits = not is_first  # so that a smaller batch gets the whole check
        elif not isinstance(error, UsageError):
            error.add_note(FAILS_AGAIN)
        raise
    return fault


def find_fault(problem: Problem, clean: Sight, every: Tensor) -> Notice | None:
    moved, order = rearranged(problem, every)
    if not differ(moved, clean.rows(order), ROUNDING):
        return None
    # A watched forward may take other kernels, so only two plain ones show that it is unsteady.
    first, clean, tolerance = clean, look(problem, every), rounding(problem, clean)
    before = generators()
    if differ(clean, first, ROUNDING) and differ(again := look(problem, every), clean, ROUNDING):
        if generators() != before:
            return RANDOM
        if problem.device.type == "cpu" or differ(again, clean, tolerance):  # GPUs sum in any order
            return STATEFUL
    if not differ(moved, clean.rows(order), tolerance):
        return None
    if len(every) == 1:
        return MIXES_ROWS
    # Every other row stays in its place, among new neighbours.
    kept = every.flip(0)[::2]
    among_others = look(problem, (every * 0 + kept[0]).index_copy(0, kept, kept))
    if differ(among_others.rows(kept), clean.rows(kept), tolerance):
        return MIXES_ROWS
    problem.model.is_tied = True  # which is harmless until a call stacks or splits the rows
    return None


def rearranged(problem: Problem, every: Tensor) -> tuple[Sight, Tensor]:
    """What some clean inputs give in other places and company, and which they are."""
    model = problem.model
    if model.may_mix_rows:
        return look(problem, every), every
    if model.examples == 1 and model.batching.rows > 1:
        # A lone example meets other rows only as its own draws, so it is scored beside one.
        with contextlib.suppress(Exception):  # a method that gives it too many rows will say so
            inputs = torch.cat([problem.x, some_draws(problem, 1)[:, 0]])
            return look(problem, every.repeat(2), inputs).rows(every), every
    order = torch.zeros_like(every)  # the first example in every place
    if len(order) > 2:  # but its own. Two rows that only swapped would keep their statistics
        order[0] = len(order) - 1
    return look(problem, order), order


def require_logits(problem: Problem, clean: Sight, every: Tensor) -> None:
    """Refuses probabilities that would be read as logits. True ones may lie in [0, 1] too."""
    model, task = problem.model, problem.task
    if task.kind != "logits" or not task.width or model.traits.squashes:
        return
    scores = find_scores(clean.as_returned, len(every))
    least, most = map(float, scores.aminmax())
    if least < 0 or most > 1:
        return
    if (width := scores.shape[1]) > 1 and not isinstance(task, CrossEntropy):
        return  # the loss reads them itself, and the top class is the same either way

    # A softmax or sigmoid may have made so many scores, by a way that could not be followed.
    is_hinted = width in model.traits.squashed or max(width, 2) in model.traits.squashed
    is_hinted = is_hinted or script_ends_in_sigmoid(model.parts())

    def is_suspect(scores: Tensor, act_squashed: bool) -> bool:
        is_squashed = act_squashed or is_hinted
        allowed = math.inf if is_squashed else rounding(problem, clean)
        return (is_squashed or width > 1) and could_be_probabilities(scores, allowed)

    is_unseen = model.traits.leaves_torch
    may_tell = is_unseen or len(scores) >= MANY_ROWS
    for turn in range(math.ceil(MANY_ROWS / len(every))):
        if not is_suspect(scores, may_tell):
            return
        far = (-1) ** turn * FAR * (1 - 3 * problem.x).roll(turn // 2, dims=1)
        with contextlib.suppress(Exception):  # it may object to such inputs
            outputs = look(problem, every, far).as_returned
            scores = torch.cat([scores, find_scores(outputs, len(every))])
    # The logits of a small, bounded network may stay in [0, 1] too, but they move little.
    known = scores.nan_to_num(1)  # as from exp(z) / (1 + exp(z))
    least, most = map(float, (known.amax(0) - known.amin(0)).aminmax())
    was_tried = len(scores) > len(every)
    act_squashed = (least > 0 or not was_tried) if is_unseen else least > 0 and most > 0.5
    if is_suspect(scores, may_tell and act_squashed):
        raise UsageError(PROBABILITIES)


def check_gradient(problem: Problem, clean: Sight, every: Tensor) -> None:
    """Where the first forward rounded or cut the gradient, mends that or sees that it is sound."""
    traits = problem.model.traits
    if not (traits.rounds or traits.cuts_gradient):
        return
    largest = float(clean.outputs.nan_to_num(0, 0, 0).abs().max().clamp_min(1))
    try_out = functools.partial(gradient_errors, problem, every, rounding(problem, clean) * largest)
    try:
        errors = try_out(SHORT_STEP)
    except NoGradient:
        return  # the method says so, or does without
    if traits.rounds:
        traits.passes_roundings = True
        mended = try_out(SHORT_STEP)
        # The true gradient is the better one in x - x.floor(), as in interpolation.
        traits.passes_roundings = not errors.nanmedian() < mended.nanmedian() / 2
        errors = mended if traits.passes_roundings else errors
    # Curvature spoils only long steps, and a coarse rounding only short ones.
    if are_mostly_missed(errors) and are_mostly_missed(try_out(LONG_STEP)):
        raise UsageError(MISLEADING)


def is_missed(errors: Tensor) -> Tensor:
    """A gradient of 0, whose error is infinite, is left to the flag for that."""
    return (errors > 1) & errors.isfinite()


def are_mostly_missed(errors: Tensor) -> bool:
    return 2 * int(is_missed(errors).sum()) > len(errors)


def gradient_errors(problem: Problem, every: Tensor, tolerance: float, length: float) -> Tensor:
    """Over random steps: what the gradient missed, over the most that it could explain."""
    errors = []
    for seed in range(math.ceil(GRADIENT_TRIALS / len(every))):
        start, other = some_draws(problem, 2, seed).unbind(1)
        step, leaf = length * (other - start), start.detach().requires_grad_()
        with torch.enable_grad():
            before = look(problem, every, leaf).log_loss
        terms = step * input_gradient([(before, torch.ones_like(before))], leaf)
        problem.meter.add(0.5)
        missed = (look(problem, every, start + step).log_loss - before - terms.sum(1)).abs()
        errors.append((missed.cpu() - USUAL_SHARE * tolerance).relu() / terms.abs().sum(1).cpu())
        if not is_missed(torch.cat(errors)).any():
            break
    return torch.cat(errors)


def some_draws(problem: Problem, count: int, seed: int = 0) -> Tensor:
    """(B, count, D) perturbed inputs, which use none of the method's random numbers."""
    return problem.inputs_at(problem.region.draw(Streams(seed, problem.streams.index).take(count)))


def look(problem: Problem, owners: Tensor, inputs: Tensor | None = None) -> Sight:
    """One forward, whose rows are the `owners`' clean inputs unless others are given."""
    model, task, count = problem.model, problem.task, len(owners)
    inputs = problem.x[owners] if inputs is None else inputs
    outputs = model(inputs.view(count, *problem.input_shape), problem.extra_of(owners))
    logits = problem.logits(outputs, count)
    problem.meter.add(0.5 * count / len(problem))
    if logits is not None:
        logits = logits.to(problem.x, copy=True)
    log_loss = task.log_loss(outputs, logits, problem.y[owners]).to(problem.x)
    if logits is not None:
        return Sight(logits, log_loss, outputs)
    parts = [
        t.reshape(count, -1).to(log_loss) for t in tensors_in(outputs) if t.shape[:1] == (count,)
    ]
    return Sight(torch.cat([log_loss.new_zeros(count, 1), *parts], dim=1), log_loss, outputs)


def differ(one: Sight, other: Sight, tolerance: float) -> bool:
    """A loss can differ where the outputs do not, if it is the loss that holds other data."""
    if torch.equal(one.outputs, other.outputs) and torch.equal(one.log_loss, other.log_loss):
        return False
    scale = one.outputs.nan_to_num(0, 0, 0).abs().max()
    losses = one.log_loss.exp(), other.log_loss.exp()
    loss_scale = scale.maximum(losses[0].nan_to_num(0, 0, 0).max())
    gaps = (one.outputs - other.outputs).abs(), (losses[0] - losses[1]).abs()
    return bool((gaps[0] > tolerance * scale).any() | (gaps[1] > 2 * tolerance * loss_scale).any())


def rounding(problem: Problem, clean: Sight) -> float:
    is_half = problem.model.input_dtype in HALVES or torch.is_autocast_enabled(problem.device.type)
    if is_half or rounds_coarsely(clean.outputs):
        return HALF_ROUNDING
    return TF32_ROUNDING if problem.device.type == "cuda" else 10 * ROUNDING


def rounds_coarsely(outputs: Tensor) -> bool:
    """A model may use half precision within itself, which shows in its outputs' last bits."""
    return any(outputs.to(half).eq(outputs).all() for half in HALVES)


def generators() -> bytes:
    """It changes when torch, NumPy or Python gives out random numbers."""
    states = [torch.get_rng_state()]
    states += torch.cuda.get_rng_state_all() if torch.cuda.is_initialized() else []
    others = pickle.dumps((random.getstate(), np.random.get_state()))
    return others + b"".join(state.numpy().tobytes() for state in states)
