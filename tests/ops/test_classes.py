"""`score_classes`, against torch's own cross-entropy and argmax."""

import math

import pytest
import torch
from torch.nn.functional import cross_entropy

from qnorm_cuda.ops.classes import score_classes
from qnorm_cuda.ops.selfcheck import compare_with_twin, example_arguments


def scored(runner, logits, labels, rivals, by_margin):
    logits, labels, rivals = (t.to(runner.device) for t in (logits, labels, rivals))
    kept, slope = logits.new_empty(2, *logits.shape)
    score, objective = logits.new_empty(2, len(logits))
    results = kept, score, objective, slope, labels.new_empty(len(logits))
    draws = len(logits) // len(labels)
    score_classes(runner.backend, *results, logits, labels, rivals, 0, draws, by_margin)
    return [result.cpu() for result in results]


@pytest.mark.parametrize("by_margin", [0, 1])
def test_each_row_meets_its_label_and_its_rival(runner, by_margin):
    logits = torch.randn(4, 5, generator=torch.Generator().manual_seed(0), dtype=torch.float64)
    labels, rivals = torch.tensor([1, 3]), torch.tensor([-1, 0, 4, -1])
    kept, score, objective, slope, is_right = scored(runner, logits, labels, rivals, by_margin)

    def value(row, label, rival):
        others = [c for c in range(5) if c != label and rival in (c, -1)]
        if by_margin:
            return row[others].max() - row[label]
        return cross_entropy(row[[label, *others]], torch.tensor(0)).log()

    y, leaf = labels.repeat_interleave(2), logits.clone().requires_grad_()
    aimed = torch.stack(list(map(value, leaf, y.tolist(), rivals.tolist())))
    torch.testing.assert_close(objective, aimed)
    torch.testing.assert_close(slope, torch.autograd.grad(aimed.sum(), leaf)[0])
    torch.testing.assert_close(score, torch.stack(list(map(value, logits, y.tolist(), [-1] * 4))))
    assert torch.equal(kept, logits)
    assert torch.equal(is_right.bool(), logits.argmax(1) == y)


def test_ties_go_as_argmax_has_them_and_nan_is_wrong(runner):
    logits = torch.tensor([[1, 1, 0], [0, 1, 1], [0, 1, math.nan], [0, math.nan, 0]])
    _, lead, *_, is_right = scored(runner, logits, torch.tensor([1]), torch.tensor([-1]), 1)
    assert is_right.tolist() == [0, 1, 0, 0]
    assert (lead > 0).tolist() == [True, False, True, True]


def test_margins_agree_with_the_twin_on_long_rows(kernels):
    arguments = example_arguments(score_classes, torch.float32, C=2500, by_margin=1)
    compare_with_twin(score_classes, arguments, kernels.device)
