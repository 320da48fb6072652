"""The check that a model is the fixed function that the estimators take it for."""

import torch

from ..messages import warn
from .problem import Problem

CLEAN_PASSES = 1  # two forwards: one for the clean loss, and one to see that it repeats


def probe(problem: Problem) -> bool:
    """Scores the clean inputs into `problem.clean`. Returns whether they score the same again."""
    model, problem.clean = problem.model, problem.at_clean()
    problem.task.check_losses()
    if model.is_rough and problem.task.may_read_probabilities:
        model.is_rough = False
        warn(
            "The model's outputs may be probabilities, which bfloat16 would round to 1, so the "
            "search runs at full precision: return logits, or leave out precision='bf16'."
        )
    again = problem.at_clean()
    return torch.allclose(problem.clean.log_loss, again.log_loss, 1e-4, 1e-4, equal_nan=True)
