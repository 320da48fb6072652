"""The script that opens docs/results.md, and the examples that go on from it."""

import re
from pathlib import Path

PAGE = Path(__file__).parents[2] / "docs/results.md"


def test_a_short_script_takes_two_networks_to_a_table_and_a_figure(tmp_path, monkeypatch):
    script, *sequels = re.findall(r"```python\n(.*?)```", PAGE.read_text(), re.DOTALL)
    assert len(script.splitlines()) < 25
    monkeypatch.chdir(tmp_path)
    exec(script, found := {})
    rows = re.findall(r"^(linear|hidden layer) & ([\d.]+) &", Path("table.tex").read_text(), re.M)
    assert rows == [(name, eps) for name in found["networks"] for eps in ("0.02", "0.05", "0.1")]
    assert Path("figure.pdf").read_bytes().startswith(b"%PDF")
    axes = found["comparison"].plot()
    assert axes.get_xlabel() == "ε"
    assert axes.lines[0].get_ydata()[0] > axes.lines[0].get_ydata()[2]
    exec("\n".join(sequels), found)
