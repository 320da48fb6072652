"""The check that a model is what the estimators take it for: a fixed function of each row alone.

It costs two forwards. The first scores the clean inputs. The second has the same shape, so that it
rounds alike, but other rows in other places. Only if they disagree do more forwards find the cause.
"""

import pickle
import random
from typing import Any, NamedTuple

import numpy as np
import torch
from torch import Tensor
from torch.utils._python_dispatch import TorchDispatchMode

from ..messages import Notice
from ..ops.random import Streams
from .batching import is_out_of_memory
from .problem import UNDERFLOW, Problem, Scores
from .trees import tensors_in

CLEAN_PASSES = 1
# How far outputs may move by rounding alone, as a share of the largest.
ROUNDING, TF32_ROUNDING, HALF_ROUNDING = 1e-4, 1e-2, 5e-2
HALVES = (torch.float16, torch.bfloat16)

FAILS_AGAIN = (
    "The model has already run once on these inputs. If it keeps state between calls, reset that "
    "at the start of its forward."
)
RANDOM = Notice(
    "unsteady",
    "The model is random in eval mode: the same input gave two losses. The estimators assume a "
    "fixed function, so turn its noise off or fix its seed. A plain function hides its modules' "
    "modes, so put those in eval mode yourself.",
)
STATEFUL = Notice(
    "unsteady",
    "The model keeps state between calls, or draws noise from a generator of its own: the same "
    "input gave two losses. The estimators assume a fixed function, so reset the state at the "
    "start of its forward, and freeze any observers.",
)
MIXES_ROWS = Notice(
    "mixes rows",
    "A row's output depends on the other rows of its batch, so the results depend on batch_size "
    "and are not those of any fixed model. The usual cause is BatchNorm on batch statistics: give "
    "it running statistics, and put any module inside a plain function in eval mode.",
)
SATURATES = Notice(
    "usage",
    "The model's outputs may be probabilities, which bfloat16 would round to 1, so the search runs "
    "at full precision: return logits, or leave out precision='bf16'.",
)


class Sight(NamedTuple):
    """What one forward gave for each row."""

    outputs: Tensor  # the logits, or else all the outputs side by side
    log_loss: Tensor
    as_returned: Any = None

    def rows(self, chosen: Tensor) -> "Sight":
        return Sight(self.outputs[chosen], self.log_loss[chosen])


def probe(problem: Problem) -> list[Notice]:
    """Scores the clean inputs into `problem.clean`, and returns what is wrong with the model."""
    model, task = problem.model, problem.task
    clean = look(problem, torch.arange(len(problem), device=problem.device))
    log_loss, logits = clean.log_loss[:, None], clean.outputs[:, None, : task.width]
    problem.clean = Scores(log_loss, logits, log_loss, log_loss[:, :0], logits[..., :0])
    task.check_losses()
    if (log_loss < UNDERFLOW).any():
        problem.may_go_flat = task.may_go_flat(clean.as_returned, problem.y)
    notices = [SATURATES] if model.is_rough and task.may_read_probabilities else []
    model.is_rough &= not notices
    try:
        fault = find_fault(problem, clean)
    except Exception as error:
        if not is_out_of_memory(error):
            error.add_note(FAILS_AGAIN)
        raise
    return [*notices, fault] if fault else notices


def find_fault(problem: Problem, clean: Sight) -> Notice | None:
    every = torch.arange(len(problem), device=problem.device)
    moved, expected = rearranged(problem, clean, every)
    if not differ(moved, expected, ROUNDING):
        return None
    if differ(look(problem, every), clean, ROUNDING):
        with NoiseDetector() as noise:  # torch may round differently under it, so it comes last
            look(problem, every)
        return RANDOM if noise.was_drawn else STATEFUL
    if not differ(moved, expected, tolerance := rounding(problem, clean)):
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


def rearranged(problem: Problem, clean: Sight, every: Tensor) -> tuple[Sight, Sight]:
    """What some clean inputs give in other places and company, and what they should give."""
    model = problem.model
    if model.may_mix_rows:
        return look(problem, every), clean
    if model.examples == 1 and model.batching.rows > 1:
        return beside_a_draw(problem) or look(problem, every), clean
    order = torch.zeros_like(every)  # the first example in every place
    if len(order) > 2:  # but its own. Two rows that only swapped would keep their statistics
        order[0] = len(order) - 1
    return look(problem, order), clean.rows(order)


def look(problem: Problem, owners: Tensor, inputs: Tensor | None = None) -> Sight:
    """One forward, whose rows are the `owners`' clean inputs unless others are given."""
    model, task, count = problem.model, problem.task, len(owners)
    inputs = problem.x[owners] if inputs is None else inputs
    given = inputs.view(count, *problem.input_shape).to(model.input_dtype)
    outputs = model(given, problem.extra_of(owners))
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


def beside_a_draw(problem: Problem) -> Sight | None:
    """A lone example meets other rows only as its own draws, so it is scored beside one."""
    point = problem.region.draw(Streams(0, problem.streams.index).take(1))
    first = torch.zeros(2, dtype=torch.int64, device=problem.device)
    try:
        inputs = torch.cat([problem.x, problem.inputs_at(point)[:, 0]])
        return look(problem, first, inputs).rows(first[:1])
    except Exception:  # of any kind, as other runtimes have their own
        return None  # it takes one row only: a method that gives it more will say so


def differ(one: Sight, other: Sight, tolerance: float) -> bool:
    """A loss can differ where the outputs do not, if it is the loss that holds other data."""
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


class NoiseDetector(TorchDispatchMode):
    """Notes whether torch, NumPy or Python gave out random numbers while it was on."""

    def __enter__(self) -> "NoiseDetector":
        self.was_drawn, self._before = False, self._other_generators()
        return super().__enter__()

    def __exit__(self, *error: Any) -> None:
        super().__exit__(*error)
        self.was_drawn |= self._before != self._other_generators()

    def __torch_dispatch__(self, op: Any, types: Any, args: Any = (), kwargs: Any = None) -> Any:
        # Attention and recurrent layers carry the tag even when their dropout is off.
        is_layer = any(word in op.__name__ for word in ("attention", "rnn", "lstm", "gru"))
        self.was_drawn |= torch.Tag.nondeterministic_seeded in op.tags and not is_layer
        return op(*args, **(kwargs or {}))

    @staticmethod
    def _other_generators() -> bytes:
        return pickle.dumps((random.getstate(), np.random.get_state()))
