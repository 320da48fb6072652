"""The tutorial's commands, in order, on a few images."""

import re
import sys
from pathlib import Path

import pytest

from qnorm_cuda.cli import main

from ..evaluation.helpers import QUICK_FLAGS

PAGE = (Path(__file__).parents[2] / "docs/tutorial.md").read_text()


@pytest.mark.filterwarnings("ignore:Clean accuracy is")
def test_the_commands_run_as_written(data, tmp_path, monkeypatch):
    monkeypatch.chdir(tmp_path)
    monkeypatch.setattr(sys, "path", sys.path[:])
    Path("digits.py").write_text(re.search(r"```python\n(.*?)```", PAGE, re.DOTALL)[1])
    few = ["--data", str(data), "--limit", "2", "--device", "cpu"]
    shorter = {"train": few, "evaluate": [*few, *QUICK_FLAGS], "compare": []}
    for words in map(str.split, re.findall(r"^    qnorm-cuda (.*)", PAGE, re.MULTILINE)):
        assert main([*words, *shorter[words[0]]]) == 0
    assert "\nq1000 & 0.3 & " in Path("table.tex").read_text()
    assert "As the noise grows" in Path("comparison.html").read_text()
