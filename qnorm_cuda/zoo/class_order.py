"""Whether a model's predictions contradict the order that its classes were assumed to have."""

import math
from collections import Counter
from collections.abc import Iterator, Sequence

BETTER = 3  # another order is likelier if it gets over this many times as many right
LUCK = 3  # standard deviations, in a sign test of a swap


def fits_another_order(labels: Sequence[int], predicted: Sequence[int]) -> bool:
    """As a whole, or in a few classes. A swap that shows in only one example cannot be told."""
    pairs = Counter(zip(labels, predicted, strict=True))
    rising = pairs.most_common()[::-1]
    right = sum(n for (label, answer), n in rising if label == answer)
    # No order gets more right than each label's commonest answer, or each answer's label.
    best = min(sum({pair[side]: n for pair, n in rising}.values()) for side in (0, 1))
    is_renamed = any(n > BETTER * (1 + pairs[a, a] + pairs[b, b]) for (a, b), n in rising)
    if is_renamed or best > max(BETTER * right, len(labels) / 2, 1):
        return True
    usual = {label: answer for (label, answer), n in rising if n > pairs[label, label]}
    for swapped in _cycles(usual):
        gained = sum(pairs[label, usual[label]] for label in swapped)
        lost = sum(pairs[label, label] for label in swapped)
        # A few examples are evidence enough, if the swap explains most of the model's errors.
        if gained - lost > min(LUCK * math.sqrt(gained + lost), (len(labels) - right) / 2):
            return True
    return False


def _cycles(successor: dict[int, int]) -> Iterator[list[int]]:
    left = dict(successor)
    while left:
        path = [next(iter(left))]
        while path[-1] in left:
            path.append(left.pop(path[-1]))
        if cycle := path[path.index(path[-1]) : -1]:
            yield cycle
