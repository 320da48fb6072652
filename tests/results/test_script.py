"""The script that opens docs/results.md, and the examples that go on from it."""

import re
from pathlib import Path

import pytest

PAGE = Path(__file__).parents[2] / "docs/results.md"


def test_a_short_script_takes_three_networks_to_a_table_and_a_figure(tmp_path, monkeypatch):
    script, *sequels = re.findall(r"```python\n(.*?)```", PAGE.read_text(), re.DOTALL)
    assert len(script.splitlines()) < 25
    monkeypatch.chdir(tmp_path)
    exec(script, found := {})
    row = r"^(width \d+) & 0.05 & 16 & [\d.]+\\% \{\[\}[\d.]+, [\d.]+\] &"
    assert re.findall(row, Path("table.tex").read_text(), re.M) == list(found["runs"])
    assert Path("figure.pdf").read_bytes().startswith(b"%PDF")
    axes = found["comparison"].plot()
    assert (axes.get_xlabel(), axes.get_ylabel()) == ("ε (ℓ∞)", "robust accuracy")
    for line, run in zip(axes.lines, found["comparison"], strict=True):
        eps, shares = line.get_data()
        assert shares[0] == pytest.approx(run.clean_accuracy.value)
        assert shares[eps <= 0.05][-1] == pytest.approx(run.robust_accuracy.value)
    exec("\n".join(sequels), found)
