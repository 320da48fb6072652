import contextlib
import math
import tempfile
from dataclasses import dataclass
from pathlib import Path

import pytest
import torch
from hypothesis import given
from hypothesis import strategies as st

from qnorm_cuda import QNormWarning
from qnorm_cuda.messages import UsageError
from qnorm_cuda.workflows.journal import Journal
from qnorm_cuda.workflows.ranks import Ranks
from qnorm_cuda.workflows.sweep import fill, sweep_indices

CPU = torch.device("cpu")


@dataclass(frozen=True)
class RankInTurn(Ranks):
    """One of several ranks that run one after another in this process."""

    def barrier(self):
        pass


def run(folder, count, batch_size, ranks=None, batches=math.inf):
    """The indices that were measured before the run ended, or was stopped after some batches."""
    seen = []

    x, y = torch.arange(2 * count).view(count, 2) / 7, torch.arange(count) % 3

    def work(rows):
        if len(seen) >= batches:
            raise KeyboardInterrupt
        seen.append(indices := [row["index"] for row in rows])
        return fill(rows, {"twice": 2 * x[indices], "label": y[indices]})

    with contextlib.suppress(KeyboardInterrupt):
        sweep_indices(work, range(count), folder, ranks or Ranks(CPU), batch_size=batch_size)
    return [index for batch in seen for index in batch]


@given(
    count=st.integers(1, 30),
    attempts=st.lists(st.tuples(st.integers(1, 7), st.integers(1, 3), st.integers(0, 2))),
)
def test_any_history_of_stops_ranks_and_batch_sizes_measures_each_example_once(count, attempts):
    with tempfile.TemporaryDirectory() as name:
        folder, seen = Path(name), []
        for batch_size, size, batches in attempts:
            for rank in range(size):
                seen += run(folder, count, batch_size, RankInTurn(CPU, rank, size), batches)
        seen += run(folder, count, 4)
        columns = Journal(folder).columns()
    assert sorted(seen) == columns["index"].tolist() == list(range(count))
    assert torch.equal(columns["twice"].float(), torch.arange(2 * count).view(count, 2) / 7 * 2)
    assert torch.equal(columns["label"], torch.arange(count) % 3)


@pytest.mark.parametrize("lost", [1, 2, 30])
def test_a_torn_last_write_costs_only_its_batch(tmp_path, lost):
    run(tmp_path, 7, 3)
    (path,) = tmp_path.iterdir()
    path.write_bytes(path.read_bytes()[:-lost])
    assert run(tmp_path, 7, 3) == [6]
    assert run(tmp_path, 7, 3) == []


def test_a_damaged_line_is_reported_and_redone(tmp_path):
    run(tmp_path, 7, 3)
    (path,) = tmp_path.iterdir()
    path.write_bytes(path.read_bytes().replace(b'"index":4', b"\0\0\0"))
    with pytest.warns(QNormWarning, match="Line 3 of .* is damaged"):
        assert run(tmp_path, 7, 3) == [3, 4, 5]


def test_a_journal_of_version_1_opens():
    columns = Journal(Path(__file__).parent / "frozen/journal-1").columns()
    assert columns["loss"].tolist() == [[0.5, math.inf], [1, 2], [0.25, 1.5]]
    assert columns["right"].tolist() == [True, True, False]


def test_a_journal_from_a_later_release_is_refused(tmp_path):
    (tmp_path / "a.jsonl").write_text('{"format":"qnorm-cuda journal","version":2}\n')
    with pytest.raises(UsageError, match="upgrade qnorm_cuda"):
        run(tmp_path, 1, 1)
